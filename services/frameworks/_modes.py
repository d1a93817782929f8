"""Keeping the thread-local modes of a suspended generator to itself.

PyTorch's `no_grad`, `autocast`, default device and current stream belong to a thread, as do JAX's
settings and CuPy's stream and device. A generator that yields inside one would leave it on for
every other call there, and two that overlap would leave it on for good.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...actors.lowlevel import after_leaving, mode_blocks, thread_modes

T = TypeVar("T")
_open_guards: list[object] = []  # Destroying one would bring back the mode that it ended.


class _Modes(NamedTuple):
    inference: bool
    grad: bool
    autocast: tuple[tuple[bool, object], ...]  # Whether it is on, and its dtype, for each device.
    has_autocast_cache: bool
    autocast_depth: int
    function_modes: list[object]  # `with torch.device(...)` is one.
    dispatch_modes: list[object]


class _TorchModes:
    """One generator's, which begin as the thread's at its first step."""

    __slots__ = ("_own", "_stream")

    def __init__(self) -> None:
        self._own: _Modes | None = None  # What it left at its last yield.
        self._stream: object = None  # Only if it chose one: a GpuService gives each step its own.

    def run(self, step: Callable[[], T]) -> T:
        if (torch := _torch()) is None:
            return self._run_before_import(step)
        outer, outer_stream = _read(torch), _current_stream(torch)
        inner = self._own or outer
        # Inference mode has no setter. Leaving this guard undoes any that the step has left open.
        with torch.inference_mode(inner.inference):
            _change(torch, outer, inner)
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            try:
                return step()
            finally:
                self._put_aside(torch, outer, outer_stream)

    def _run_before_import(self, step: Callable[[], T]) -> T:
        """If the step imports PyTorch, the thread's own modes can only have been the defaults."""
        try:
            return step()
        finally:
            if (torch := _torch()) is not None:
                autocast = (False, torch.bfloat16), (False, torch.float16)
                self._put_aside(torch, _Modes(False, True, autocast, True, 0, [], []), None)
                if torch.is_inference_mode_enabled():
                    _open_guards.append(guard := torch.inference_mode(False))
                    guard.__enter__()

    def _put_aside(self, torch: Any, outer: _Modes, outer_stream: Any) -> None:
        self._own, self._stream = _read(torch), None
        _change(torch, self._own, outer)
        if (stream := _current_stream(torch)) is not None:
            usual = torch.cuda.default_stream() if outer_stream is None else outer_stream
            if stream != usual:
                self._stream = stream
                if not torch.cuda.is_current_stream_capturing():
                    usual.wait_stream(stream)  # The step ends with the usual stream's work.
                if stream.device != usual.device:
                    torch.cuda.set_stream(torch.cuda.default_stream(stream.device))
                torch.cuda.set_stream(usual)


def _torch() -> Any:
    torch = sys.modules.get("torch")
    # Another thread may be importing it, and before version 2.4 it lacks that function.
    is_ready = hasattr(torch, "get_autocast_dtype") and hasattr(torch, "inference_mode")
    return torch if is_ready and hasattr(torch, "cuda") else None


def _current_stream(torch: Any) -> Any:
    # Asking for the stream of a card that has no context would make one.
    is_used = torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(
        torch.cuda.current_device()
    )
    return torch.cuda.current_stream() if is_used else None


def _read(torch: Any) -> _Modes:
    native, is_on, dtype = torch._C, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast_increment_nesting()  # The depth has no getter.
    return _Modes(
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        ((is_on("cpu"), dtype("cpu")), (is_on("cuda"), dtype("cuda"))),
        torch.is_autocast_cache_enabled(),
        torch.autocast_decrement_nesting(),
        [*map(native._get_function_stack_at, range(native._len_torch_function_stack()))],
        [*map(native._get_dispatch_stack_at, range(native._len_torch_dispatch_stack()))],
    )


def _change(torch: Any, old: _Modes, new: _Modes) -> None:
    native = torch._C
    native._set_grad_enabled(new.grad)  # Whatever the old one: an inference guard resets it.
    if old == new:
        return
    if old.function_modes != new.function_modes:
        for _ in old.function_modes:
            native._pop_torch_function_stack()
        for mode in new.function_modes:
            native._push_on_torch_function_stack(mode)
    if old.dispatch_modes != new.dispatch_modes:
        for _ in old.dispatch_modes:
            native._pop_torch_dispatch_stack(None)
        for mode in new.dispatch_modes:
            native._push_on_torch_dispatch_stack(mode)
    if old.autocast != new.autocast or old.autocast_depth != new.autocast_depth:
        _change_autocast(torch, old, new)
    torch.set_autocast_cache_enabled(new.has_autocast_cache)


def _change_autocast(torch: Any, old: _Modes, new: _Modes) -> None:
    for device, (is_on, dtype) in zip(("cpu", "cuda"), new.autocast, strict=True):
        torch.set_autocast_enabled(device, is_on)
        torch.set_autocast_dtype(device, dtype)
    for _ in range(new.autocast_depth - old.autocast_depth):
        torch.autocast_increment_nesting()
    for _ in range(old.autocast_depth - new.autocast_depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()  # Its casts may be of other dtypes, or of weights since changed.


class _JaxModes:
    """The settings that one generator has entered, such as `jax.default_device(...)`."""

    __slots__ = ("_own",)

    def __init__(self) -> None:
        self._own: dict[Any, object] = {}

    def run(self, step: Callable[[], T]) -> T:
        outer = _read_jax()
        for setting, value in self._own.items():
            setting.set_local(value)
        try:
            return step()
        finally:
            if left := _read_jax():
                unset = sys.modules["jax._src.config"].config_ext.unset
                self._own = {s: v for s, v in left.items() if v is not outer.get(s, unset)}
                for setting in self._own:
                    setting.set_local(outer.get(setting, unset))


def _read_jax() -> dict[Any, object]:
    config = sys.modules.get("jax._src.config")
    if config is None or not hasattr(config, "config_ext"):
        return {}
    settings = list(getattr(config, "config_states", {}).values())
    return {setting: setting.get_local() for setting in settings}


def _join_stream(block: Any) -> None:
    """If the block that a step has left set a stream, have the current one follow that."""
    torch, cupy = _torch(), sys.modules.get("cupy")
    if torch and isinstance(block, torch.cuda.StreamContext) and block.stream is not None:
        torch.cuda.current_stream().wait_stream(block.stream)
    elif cupy and isinstance(block, cupy.cuda.stream._BaseStream) and not block.is_capturing():
        cupy.cuda.get_current_stream().wait_event(block.record())


after_leaving.append(_join_stream)
thread_modes.update(torch=_TorchModes, jax=_JaxModes)
mode_blocks.update(
    torch={"_DecoratorContextManager", "autocast", "device", "StreamContext"},
    jax={"StateContextManager"},
    cupy={"_BaseStream", "Device"},
)
