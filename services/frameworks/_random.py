"""A service or job that seeds PyTorch keeps that sequence of random numbers to itself.

PyTorch has one default generator for each device, and dropout and attention take no other. So
those who draw from it take turns: each random operation locks it, and first swaps in its caller's
state if it holds another's. A capture takes its turns too, and so fails nobody.

Operations are intercepted only from when one seeds beside another, or a graph is wanted.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...actors import Call
from ...actors.lowlevel import ServiceEntry, this_thread, thread_states
from ._capturing import capturing
from ._imported import after_import

States = dict[int, Any]
"""The states that one service or job has put aside, as generators, by device. The CPU is -1."""

_unseeded: States = {}  # Of plain threads, and of the services and jobs that never seeded.
_seeded: weakref.WeakKeyDictionary[Call[Any], States] = weakref.WeakKeyDictionary()
_generators: dict[int, SharedGenerator] = {}
_libraries: list[object] = []  # Dropping one would end its interception.
_lock = threading.RLock()
_serial = itertools.count()


class SharedGenerator:
    """One device's default generator. Its methods need the lock."""

    def __init__(self, device: int, generator: Any, holder: States) -> None:
        self.lock, self.generator = threading.RLock(), generator
        self._device, self._holder = device, holder

    def own(self) -> Any:
        """The generator that has the state of the running service or job."""
        if (states := _own_states()) is self._holder:
            return self.generator
        if self._device not in states:
            seed = hash((self.generator.initial_seed(), next(_serial)))
            states[self._device] = self.generator.clone_state().manual_seed(seed)
        return states[self._device]

    def claim(self) -> None:
        """Put that state in the default generator."""
        if (own := self.own()) is not self.generator:
            self._holder[self._device] = self.generator.clone_state()
            self.generator.set_state(own.get_state())
            self._holder = _own_states()

    @contextlib.contextmanager
    def replaced_by(self, other: Any) -> Iterator[None]:
        own = self.generator.graphsafe_get_state()
        self.generator.graphsafe_set_state(other)
        try:
            yield
        finally:
            self.generator.graphsafe_set_state(own)


def shared_generator(device: int) -> SharedGenerator:
    return _generators[device]


def take_turns(torch: Any) -> None:
    """From now on, keep apart those who draw from the default generators."""
    with _lock:
        if _libraries:
            return
        if torch.cuda.is_available():
            torch.cuda.init()  # Which applies a seed that was waiting for it. It makes no context.
        holder = next((own for owner, own in _seeded.items() if not owner._done()), _unseeded)
        defaults = torch.default_generator, *torch.cuda.default_generators
        for device, generator in enumerate(defaults, -1):
            _generators[device] = SharedGenerator(device, generator, holder)
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for op in _random_operations(torch):
            library.impl(op, _in_turn(torch, op), "BackendSelect", with_keyset=True)
        _wrap(torch, ["get_rng_state", "set_rng_state", "initial_seed"], _on_own_state)


def is_in_pool_job() -> bool:
    task = this_thread().task
    return task is not None and not isinstance(task.entry, ServiceEntry)


def _own_states() -> States:
    owner = _running()
    return _unseeded if owner is None else _seeded.get(owner, _unseeded)


def _running() -> Call[Any] | None:
    """A call that ends with the service or job that this thread is running."""
    task: Any = this_thread().task
    if task is None:
        return None
    owner: Call[Any] = task.entry.closed if isinstance(task.entry, ServiceEntry) else task.call
    return owner


def _random_operations(torch: Any) -> Iterator[Any]:
    """Those that draw by themselves. The rest, such as `rand`, call one of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    indirect = "CompositeImplicitAutograd", "CompositeExplicitAutograd", "BackendSelect"
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and not any(has_kernel(name, key) for key in indirect):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.nondeterministic_seeded in op.tags and packet != "_fused_sdp_choice":
                yield op


def _in_turn(torch: Any, op: Any) -> Callable[..., Any]:
    this_key, names = torch._C.DispatchKey.BackendSelect, [a.name for a in op._schema.arguments]
    rate = names.index("dropout_p") if "dropout_p" in names else None

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(op.redispatch, keys.remove(this_key), *args, **kwargs)
        if kwargs.get("generator") or (rate is not None and not any(args[rate : rate + 1])):
            return run()
        tensor = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        if (shared := _generators.get(tensor.get_device())) is None:
            return run()
        with shared.lock:
            if tensor.is_cuda and capturing.generator is not None:
                with shared.replaced_by(capturing.generator):
                    return run()
            if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                shared.claim()
            return run()

    return kernel


def _wrap(torch: Any, names: list[str], wrapper: Callable[[Any], Any]) -> None:
    for package in torch, torch.cuda:
        for name in names:
            if function := getattr(package, name, None):
                wrapped = functools.wraps(function)(wrapper(function))
                setattr(package, name, wrapped)
                setattr(package.random, name, wrapped)


def _on_own_state(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if capturing.generator is not None:
            raise RuntimeError(f"a graph cannot repeat {function.__name__}()")
        with _lock, contextlib.ExitStack() as locks:
            for shared in _generators.values():
                locks.enter_context(shared.lock)
                if not _is_in_a_capture():
                    shared.claim()
            return function(*args, **kwargs)

    return wrapper


def _is_in_a_capture() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _seeding(function: Callable[..., Any]) -> Callable[..., Any]:
    seed = _on_own_state(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            owner = _running()
            if owner is not None and _has_company(owner):
                take_turns(sys.modules["torch"])
            if not _libraries:
                _seeded.clear()  # The generators are about to be this caller's alone.
            if owner is not None:
                _seeded.setdefault(owner, {})
            return seed(*args, **kwargs)

    return wrapper


def _has_company(owner: Call[Any]) -> bool:
    threads = [reference() for reference in thread_states.valuerefs()]
    is_another_busy = any(one and one.task and one is not this_thread() for one in threads)
    return is_another_busy or any(other is not owner and not other._done() for other in _seeded)


def _forget() -> None:
    """A forked child has one thread, and may not touch CUDA."""
    global _lock
    _lock = threading.RLock()
    cpu = _generators.get(-1)
    _generators.clear()
    if cpu is not None:
        _generators[-1] = SharedGenerator(-1, cpu.generator, _unseeded)
    _seeded.clear()


os.register_at_fork(after_in_child=_forget)
after_import("torch", lambda torch: _wrap(torch, ["manual_seed", "manual_seed_all"], _seeding))
