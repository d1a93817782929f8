"""One captured call: what goes into it before a replay, and what comes out after."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from gpuactors._native import View

from .._capturing import capturing
from .._random import shared_generator
from . import _rows
from ._reach import Reach
from ._recorder import Recorder, is_on_gpu, storage_id
from ._stream import CaptureStream, borrow, tensor_over
from ._training import Gradients, GradientStore, capturable, gradients_of
from ._trees import Outline, call, flatten, rebuild

_UNTIL_ISSUED = 1
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_refuse_backward = torch._C._functions.DelayedError
_NO_BACKWARD = (
    b"backward cannot pass through a result of ga.graphed, which keeps no activations. "
    b"Call backward() inside the graphed function."
)


class Graph:
    """Its inputs and outputs are scratch, which the next replay on its stream overwrites."""

    def __init__(
        self, stream: CaptureStream, size: int | None, rates: list[float], store: GradientStore
    ) -> None:
        self._stream, self._size, self._rates = stream, size, rates
        self._generator = stream.make_generator()
        self._draws: int | None = None  # How far a replay advances it. The first one tells.
        self._rate_tensors: list[Any] = []
        self._freed: list[object] = []
        self.gradients = Gradients(store)

    def capture(
        self,
        function: Callable[..., Any],
        outline: Outline,
        tensors: list[Any],
        reach: Reach,
        leaves: list[Any],
        generators: Iterable[Any],
        is_scheduled: bool,
    ) -> str | None:
        """It has no effect on the device. Returns the line of any tensor that the function kept."""
        if is_scheduled:
            like = reach.optimisers[0].param_groups[0]["params"][0]
            self._rate_tensors = [like.new_full((), r, dtype=torch.float32) for r in self._rates]
        recorder, before = Recorder(self._stream.includes), gradients_of(leaves)
        try:
            with (
                capturable(reach.optimisers, self._rate_tensors),
                _no_autocast_cache(),
                self._stream.capture(
                    self._generator, generators, lambda: recorder.has_work
                ) as graph,
            ):
                self._run(function, outline, tensors, recorder)
                self.gradients.capture(leaves, before, recorder.used, self._stream.outside())
                self._graph, self._touches = graph, capturing.touches
        finally:
            for leaf, gradient in zip(leaves, before, strict=True):
                leaf.grad = gradient
        # What the function no longer has must be freed, for that is how a replay learns of it.
        used, freed = recorder.used, self._freed.append
        self._used = {key: weakref.ref(t.untyped_storage(), freed) for key, t in used.items()}
        self._until_replayed, self._written = used, recorder.written & used.keys()
        self._versioned = [t for t in reach.tensors if storage_id(t) in self._written]
        self._on_cpu = [(t, t.detach().clone()) for t in used.values() if not is_on_gpu(t)]
        return recorder.kept(map(storage_id, self._outputs), generation=2)

    def _run(
        self, function: Callable[..., Any], outline: Outline, tensors: list[Any], recorder: Recorder
    ) -> None:
        rows = _rows.count_rows(tensors) if self._size else None
        self._padded = [rows is not None and _rows.has_rows(tensor, rows) for tensor in tensors]
        inputs = [
            _blank(tensor, self._size if is_padded else None)
            for tensor, is_padded in zip(tensors, self._padded, strict=True)
        ]
        versions = [tensor._version for tensor in inputs]
        with recorder.recording():
            result = call(function, outline, inputs)
        self._outline, outputs = split_result(result, inputs, self._size)
        self._changed = {i for i, tensor in enumerate(inputs) if tensor._version != versions[i]}
        self._need_grad = [tensor.requires_grad for tensor in outputs]
        outputs = [tensor.detach().resolve_conj().resolve_neg() for tensor in outputs]
        for tensor in inputs:
            recorder.used.pop(storage_id(tensor), None)
        self._inputs = [borrow(tensor) for tensor in inputs]
        self._outputs = [borrow(tensor) if is_on_gpu(tensor) else tensor for tensor in outputs]

    def fits(self, rates: list[float]) -> bool:
        return (
            (rates == self._rates or bool(self._rate_tensors))
            and not self._freed
            and self.gradients.are_in_place()
            and all(itertools.starmap(torch.equal, self._on_cpu))
        )

    def overlaps(self, tensors: list[Any]) -> bool:
        """Whether a write would have to show through an argument, of which it has only a copy."""
        if not (self._changed or self._written):
            return False
        storages = set(map(storage_id, tensors))
        if self._changed:
            return len(storages) < len(tensors) or not storages.isdisjoint(self._used)
        return not self._written.isdisjoint(storages)

    def replay(self, tensors: list[Any], rows: int | None, rates: list[float]) -> Any:
        if rows != self._size:
            for tensor, own, is_padded in zip(tensors, self._inputs, self._padded, strict=True):
                _rows.pad(tensor, len(own), own) if is_padded else own.copy_(tensor.detach())
        elif tensors:
            torch._foreach_copy_(self._inputs, tensors)
        if rates != self._rates:
            for tensor, rate in zip(self._rate_tensors, rates, strict=True):
                tensor.fill_(rate)
            self._rates = rates
        is_first = self._draws is None
        self._order_buffers()
        self._launch()
        self._order_buffers()
        self.gradients.clear()
        torch._C._increment_version(self._versioned)
        if is_first:  # PyTorch does not see what another library's kernel writes.
            self._changed.update(changed(tensors, self._inputs))
            self._until_replayed = {}
        for index in self._changed:
            copy_back(tensors[index], self._inputs[index])
        outputs = self._outputs if rows == self._size else [t[:rows] for t in self._outputs]
        results = map(as_result, map(torch.Tensor.clone, outputs), self._need_grad)
        return rebuild(self._outline, [*tensors, *results])

    def _launch(self) -> None:
        """Draw the numbers that come next in the caller's sequence, as an eager call would."""
        if self._draws == 0:
            self._stream.replay(self._graph)
            return
        shared, own = shared_generator(self._stream.device), self._generator
        with shared.lock:
            default = shared.own()
            own.manual_seed(default.initial_seed()).set_offset(offset := default.get_offset())
            if self._draws is None:
                self._stream.replay(self._graph)
                self._draws = own.get_offset() - offset
                default.set_offset(offset + self._draws)
                return
            default.set_offset(offset + self._draws)
        self._stream.replay(self._graph)

    def _order_buffers(self) -> None:
        if self._touches:
            stream = torch.cuda.current_stream(self._stream.device).cuda_stream or 1
            client, steps = self._touches[0][0], [step for _, step in self._touches]
            client.check_not_freed(steps)
            client.send(steps, streams=[stream], until=_UNTIL_ISSUED)


def split_result(result: Any, inputs: list[Any], size: int | None) -> tuple[Outline, list[Any]]:
    """Its outline over the inputs and then its other tensors, and those others."""
    tensors, opaque = list(inputs), []  # type: ignore[var-annotated]
    outline, outputs = flatten(result, tensors, opaque), tensors[len(inputs) :]
    for value in *tensors, *(value for value in opaque if isinstance(value, View)):
        if type(value) not in _PLAIN_TENSORS or getattr(value, "layout", None) is not torch.strided:
            raise TypeError(f"a graph takes and returns plain, dense tensors, not a {type(value)}")
    if size is not None:
        _rows.check_results(outputs, size)
    return outline, outputs


def as_result(tensor: Any, needs_grad: bool) -> Any:
    return _refuse_backward(_NO_BACKWARD, 1)(tensor.requires_grad_()) if needs_grad else tensor


def changed(tensors: list[Any], copies: list[Any]) -> Iterator[int]:
    for index, (tensor, copy) in enumerate(zip(tensors, copies, strict=True)):
        head = copy[: len(tensor)] if tensor.dim() else copy
        if tensor is not copy and not torch.equal(_bytes(tensor), _bytes(head)):
            yield index


def copy_back(tensor: Any, copy: Any) -> None:
    tensor.copy_(copy[: len(tensor)] if tensor.dim() else copy)


def _bytes(tensor: Any) -> Any:
    flat = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8)


def _blank(tensor: Any, rows: int | None) -> Any:
    """Not by `torch.empty`, which in deterministic mode would put a fill into the graph."""
    like = torch.empty_like(tensor, device="meta")
    if rows is not None:
        like = like.new_empty((rows, *tensor.shape[1:]))
    return tensor_over(torch.UntypedStorage(like.nbytes, device=tensor.device), like)


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """A graph must cast the weights itself, since they may have changed by its next replay."""
    was_on = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_on)
