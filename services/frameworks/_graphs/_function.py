"""When a call runs as usual, is captured, or is replayed.

A new kind of call first runs as usual, watched, until one such run leaves nothing behind that a
replay would omit. The next is captured, which does nothing on the device, and then replayed.
"""

from __future__ import annotations

import functools
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from ....actors import Error
from ....actors.lowlevel import name_of
from .._random import take_turns
from . import _rows, _stream, _training
from ._graph import Graph, as_result, changed, copy_back, split_result
from ._reach import Reach
from ._recorder import Recorder, running, storage_id, user_line
from ._trees import Outline, call, flatten, overwrite, rebuild
from ._turns import end_call

_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
MAX_GRAPHS = 128
_MAX_CASES = 4 * MAX_GRAPHS
_MAX_UNSTEADY_RUNS = 3  # The first runs may well set things up, as an optimiser's first step does.
# Watching or capturing costs several calls, so if shapes never repeat only one call in so many is.
_CALLS_PER_TRY = 16
_MAX_CREDIT = 3 * MAX_GRAPHS * _CALLS_PER_TRY


class CaptureError(Error, RuntimeError):
    """A function given to `ga.graphed` does something that a replay would not."""


class _Settings(NamedTuple):
    training: bytes
    options: Hashable
    learning: Hashable = ()
    has_gradient: bytes = b""


class _Case:
    """The calls with one set of shapes, plain arguments and modes, on one stream."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.trains = torch.is_grad_enabled() or bool(reach.optimisers)
        self.is_ready: dict[_Settings, bool] = {}  # False where it must always run as usual.
        self.generators: dict[int, Any] = {}
        self.graphs: list[tuple[_Settings, Graph]] = []
        self.unsteady_runs, self.fault = 0, ""
        self.rates: list[float] = []

    def read(self) -> tuple[_Settings, list[float]]:
        reach = self.reach
        if not self.trains:
            return _Settings(reach.training_flags(), ()), []
        options, rates = _training.options(reach.optimisers)
        present = bytes([grad is not None for grad in _training.gradients_of(reach.leaves)])
        learning = _training.learning_flags(reach.leaves)
        return _Settings(reach.training_flags(), options, learning, present), rates


class GraphedFunction:
    def __init__(self, function: Callable[..., Any], pad_rows: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._pads = function, pad_rows
        self._lock = threading.RLock()
        self._cases: dict[Hashable, _Case] = {}
        self._recent: dict[Graph, _Case] = {}  # The least recently used first.
        self._streams: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._store = _training.GradientStore()
        self._credit, self._is_scheduled = _MAX_CREDIT, False
        self._has_checked_rows = False
        if torch.cuda.is_initialized():  # As a decorator, it must not start CUDA at an import.
            take_turns(torch)

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedFunction, (self._function, self._pads)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it has graphs for each instance, which go when that does."""
        if instance is None or not isinstance(function := self._function, FunctionType):
            return self
        own, name = vars(instance), f"graphed {function.__module__}.{function.__qualname__}"
        if name not in own or own[name]._function.__self__ is not instance:  # As after `copy`.
            own[name] = GraphedFunction(MethodType(function, instance), self._pads)
        return own[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.recorder is None and _stream.may_use_gpu():
            tensors: list[Any] = []
            opaque: list[Any] = []
            began, outline = time.monotonic(), flatten((args, kwargs), tensors, opaque)
            if (found := self._key(outline, tensors)) is not None:
                with self._lock:
                    outcome = self._call(*found, tensors, opaque)
                if outcome is not None:
                    for name, value in outcome[1].items():
                        overwrite(args[name] if type(name) is int else kwargs[name], value)
                    end_call(began)
                    return outcome[0]
        return self._function(*args, **kwargs)

    def _key(self, outline: Outline, tensors: list[Any]) -> tuple[_Key, int | None] | None:
        """With it, the number of rows if they are padded. None if it cannot be replayed."""
        place, has_grad = _stream.place_of(tensors), torch.is_grad_enabled()
        if place is None or (has_grad and any([tensor.requires_grad for tensor in tensors])):  # noqa: C419
            return None
        rows = _rows.count_rows(tensors) if self._pads else None
        if rows == 0:
            return None
        layouts = [
            (t.dtype, t.shape[1:])
            if rows and _rows.has_rows(t, rows)
            else (t.dtype, t.shape, t.is_contiguous() or t.stride())
            for t in tensors
        ]
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = has_grad, torch.is_inference_mode_enabled(), autocast, _precision()
        return _Key(outline, tuple(layouts), rows and _rows.round_up(rows), place, modes), rows

    def _call(self, key: _Key, rows: int | None, tensors: list[Any], opaque: list[Any]) -> Any:
        """As `_trees.call` returns it, or None if the function is simply to be called."""
        if rows != key.size and not self._has_checked_rows:
            # Once unpadded, or a first dimension that is the padded size by chance would be cut.
            outcome = self._run(key, tensors, rows)
            self._has_checked_rows = True
            return outcome
        self._credit = min(self._credit + 1, _MAX_CREDIT)
        if (case := self._cases.get(key)) is not None and not case.reach.is_intact():
            self._forget([k for k, other in self._cases.items() if not other.reach.is_intact()])
            case = None
        if case is None:
            if self._credit < _CALLS_PER_TRY:
                return self._run(key, tensors)
            case = self._add_case(key, [self._function, *opaque])
        if case.unsteady_runs >= _MAX_UNSTEADY_RUNS:
            raise self._refusal(case.fault)
        settings, rates = case.read()
        for wanted, graph in case.graphs:
            if wanted == settings and graph.fits(rates):
                return self._replay(graph, key, rows, tensors, rates)
        if case.is_ready.get(settings) is False:
            return None
        if self._credit < _CALLS_PER_TRY:
            return self._run(key, tensors)
        if settings not in case.is_ready:
            self._credit -= _CALLS_PER_TRY * (1 + len(case.is_ready))  # They may never repeat.
            return self._watch(case, key, rows, tensors)
        graph = self._capture(case, key, tensors)
        self._credit -= _CALLS_PER_TRY  # A refusal is free, so that it never ends.
        return self._replay(graph, key, rows, tensors, rates)

    def _replay(
        self, graph: Graph, key: _Key, rows: int | None, tensors: list[Any], rates: list[float]
    ) -> Any:
        self._recent[graph] = self._recent.pop(graph)
        if graph.overlaps(tensors):
            return self._run(key, tensors)
        _old_gradients = graph.gradients.attach()  # Held here, since the replay may read them.
        if _old_gradients is None:
            self._forget(list(self._cases))  # Those of the store are now their keeper's.
            return self._run(key, tensors)
        return graph.replay(tensors, rows, rates)

    def _run(self, key: _Key, tensors: list[Any], rows: int | None = None) -> Any:
        """Eagerly. A result may be a view of the function's state, so it is copied even so."""
        outline, outputs = split_result(call(self._function, key.outline, tensors), tensors, rows)
        return rebuild(outline, [*tensors, *map(torch.Tensor.clone, outputs)])

    def _add_case(self, key: _Key, roots: list[Any]) -> _Case:
        take_turns(torch)
        if len(self._cases) >= _MAX_CASES:
            del self._cases[next(k for k, case in self._cases.items() if not case.graphs)]
        reach = next(reversed(self._cases.values())).reach if self._cases else None
        if reach is None or not (reach.covers(roots) and reach.is_intact()):
            reach = Reach(roots)
        return self._cases.setdefault(key, _Case(reach))

    def _forget(self, keys: list[Hashable]) -> None:
        for key in keys:
            for _, graph in self._cases.pop(key).graphs:
                del self._recent[graph]
        self._store = _training.GradientStore()

    def _evict(self, graphs: list[Graph]) -> None:
        for graph in graphs:
            case = self._recent.pop(graph)
            case.graphs = [pair for pair in case.graphs if pair[1] is not graph]

    def _watch(self, case: _Case, key: _Key, rows: int | None, tensors: list[Any]) -> Any:
        before, recorder, inputs = (*case.read(), case.reach.epochs()), Recorder(), tensors
        if rows and key.size and rows != key.size:
            inputs = [_rows.pad(t, key.size) if _rows.has_rows(t, rows) else t for t in tensors]
        for optimiser in case.reach.optimisers:
            optimiser._warned_capturable_if_run_uncaptured = True  # It is about to be.
        old_gradients = _training.gradient_storages(case.reach.leaves)
        with recorder.recording():
            result = call(self._function, key.outline, inputs)
        if not tensors and not recorder.has_work:
            case.is_ready[before[0]] = False
            return result
        outline, outputs = split_result(result, inputs, key.size)
        del result
        if inputs is not tensors:
            for index in changed(tensors, inputs):
                copy_back(tensors[index], inputs[index])
            outputs = [tensor[:rows] for tensor in outputs]
        flags = before[0].training
        may_learn = not recorder.has_backward and (any(flags) or not flags)
        if may_learn and any(tensor.requires_grad for tensor in outputs):
            case.is_ready[before[0]] = False  # Its caller will want the activations.
        else:
            outputs = [as_result(t.detach().clone(), t.requires_grad) for t in outputs]
            torch.clear_autocast_cache()
            self._judge(case, key, recorder, before, inputs, old_gradients)
        return rebuild(outline, [*tensors, *outputs])

    def _judge(
        self,
        case: _Case,
        key: _Key,
        recorder: Recorder,
        before: tuple[_Settings, list[float], list[int]],
        inputs: list[Any],
        old_gradients: set[int],
    ) -> None:
        """Decide from a watched run whether the next like it may be captured."""
        reach, (settings, rates, epochs), given = case.reach, before, set(map(id, inputs))
        leaves = [t for t in recorder.used.values() if t.requires_grad and t.is_leaf]
        found = [value for value in (*recorder.objects, *leaves) if id(value) not in given]
        _training.move_counters([v for v in found if isinstance(v, torch.optim.Optimizer)])
        gradients = old_gradients | _training.gradient_storages([*reach.leaves, *leaves])
        is_last = case.unsteady_runs == _MAX_UNSTEADY_RUNS - 1
        line = recorder.kept(gradients, generation=2 if is_last else 1)
        now, rates_now = case.read()
        uses_gradients = recorder.has_backward or recorder.used.keys() & gradients
        storages = recorder.used.keys() - map(storage_id, inputs) - gradients
        if line or not (reach.is_intact() and reach.covers(found) and storages <= reach.storages):
            self._forget([key])
            roots = [*reach.roots, *(value for value in found if not reach.covers([value]))]
            renewed = _Case(Reach(roots, storages))
            renewed.unsteady_runs = case.unsteady_runs
            case = self._cases[key] = renewed
            fault = _KEEPS.format(line) if line else "it uses other tensors or modules at each call"
        elif (now.options, rates_now, reach.epochs()) != (settings.options, rates, epochs):
            fault = "it changes an optimiser's options. Step the scheduler outside"
        else:
            fault = ""
        case.unsteady_runs, case.fault = case.unsteady_runs + 1 if fault else 0, fault
        if uses_gradients and not case.trains:
            case.trains = True
        elif not fault:
            if len(case.is_ready) >= MAX_GRAPHS:
                case.is_ready.clear()
            case.is_ready[settings] = now[:3] == settings[:3]  # A replay would not call `eval()`.
            case.generators.update(recorder.generators)
            case.rates = case.rates or rates

    def _capture(self, case: _Case, key: _Key, tensors: list[Any]) -> Graph:
        settings, rates = case.read()
        self._is_scheduled |= rates != case.rates  # Until then, a rate keeps all its digits.
        stream = self._streams.get(key.place)
        if stream is not None and stream.is_fragmented():
            self._evict(list(self._recent))
            stream = None
        self._evict(list(self._recent)[: 1 - MAX_GRAPHS])
        stream = self._streams[key.place] = stream or _stream.CaptureStream(key.place[0])
        graph = Graph(stream, key.size, rates, self._store)
        try:
            line = graph.capture(
                self._function,
                key.outline,
                tensors,
                case.reach,
                case.reach.leaves if case.trains else [],
                case.generators.values(),
                self._is_scheduled and bool(rates),
            )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, Error) as error:
            frames = reversed(list(traceback.walk_tb(error.__traceback__)))
            reason = str(error).partition("\n")[0].rstrip(".")
            reason = next((plain for words, plain in _REASONS.items() if words in reason), reason)
            raise self._refusal(f"{reason}.\nAt {user_line(frames)}") from error
        if line or not case.reach.is_intact():
            raise self._refusal(_KEEPS.format(line or "an unknown line"))
        case.graphs.append((settings, graph))
        self._recent[graph] = case
        return graph

    def _refusal(self, reason: str) -> CaptureError:
        return CaptureError(f"ga.graphed cannot capture {name_of(self._function)}: {reason}")


class _Key(NamedTuple):
    outline: Outline
    layouts: Hashable
    size: int | None  # The number of rows, rounded up.
    place: tuple[int, int]
    modes: Hashable


_REASONS = {  # For PyTorch's own words, where those mislead.
    "legacy stream": "a loss or output of an eager call holds its weights' old graph. Delete it",
    "is pinned": "it copies between the CPU and the GPU. Make that tensor outside",
}
_KEEPS = (
    "it keeps a tensor that it makes, which a replay would overwrite. Return it, or copy it into "
    "one that was made before.\nIt is made at {}"
)
