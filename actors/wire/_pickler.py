"""cloudpickle, with large buffers out of band, descriptors, and one identity for each class.

A class that cannot be imported goes by value, and cloudpickle finds the receiver's copy again by a
tracking id. It would refill that class on every arrival. That is right for a copy, which must be
as its sender has it. It is wrong for the original, and for a service's class, which keeps state.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import cloudpickle

from ._blocks import Block, BlockCopier
from ._descriptors import Descriptor
from ._payload import INLINE_BYTES, Payload, loading
from ._reducers import reducers

_CACHED_FUNCTION = type(functools.cache(len))
_DLPACK_CUDA = 2, 13  # Device memory, and managed memory.

_originals: weakref.WeakSet[type] = weakref.WeakSet()
copies: weakref.WeakKeyDictionary[type, Collection[str]] = weakref.WeakKeyDictionary()
"""Other processes' classes, with the names of the attributes that each last came with."""
service_classes: set[type] = set()
"""The copies that came with this process's service."""
# The latest copies of a script's classes and functions, by name. Only the classes are kept alive.
_in_main: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_script_classes: dict[str, type] = {}
# For threads that keep classes apart: their own copies, and each one's id in the other process.
_this_thread = threading.local()
_tracking_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
shared_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""This script's classes that came with a connected service, by the ids that all clients use."""

# Most pickles name the same few helpers, and cloudpickle is slow to find that they can be imported.
_helpers: dict[int, object] = {id(marshal.loads): marshal.loads}


class _Parts:
    """The pickler's file. It holds no reference to the pickler, whose memo holds the value."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.buffers: list[memoryview] = []

    def write(self, piece: Any) -> None:
        self.pieces.append(piece if type(piece) is bytes else pickle.PickleBuffer(piece).raw())

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if is_large := len(view := buffer.raw()) > INLINE_BYTES:
            self.buffers.append(view)
        return not is_large


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies one value.

    Args:
        known: Classes that the receiver has and keeps, and that are only named.
        reduce_first: A reducer for functions and other objects, which comes before all others.
        ids: The tracking ids of those classes that are not to have cloudpickle's.

    Attributes:
        by_value: The functions and classes that have gone whole so far.
    """

    def __init__(
        self,
        known: Collection[type] = (),
        reduce_first: Callable[[Any], Any] | None = None,
        ids: Mapping[type, str] = _tracking_ids,
    ) -> None:
        self._parts = _Parts()
        super().__init__(self._parts, 5, self._parts.keeps_in_band)
        self.by_value: list[Any] = []
        self._known, self._reduce_first, self._ids = known, reduce_first, ids
        self._attached: list[Block | Descriptor] = []
        self._classes: set[type] = set()

    def copy(self, value: object) -> Payload:
        self.dump(value)
        pieces, copier = self._parts.pieces, BlockCopier()
        pickled: bytes | list[Block]
        if sum(map(len, pieces)) <= INLINE_BYTES:
            pickled = b"".join(pieces)
        else:
            pickled = [copier.copy(piece, to_file=False) for piece in pieces]
        buffers = [copier.copy(view, to_file=True) for view in self._parts.buffers]
        return Payload(pickled, buffers, self._attached, frozenset(self._classes))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _helpers:
            return NotImplemented
        kind = type(value)
        if kind is types.CodeType:
            return _reduce_code(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if self._reduce_first and (reduced := self._reduce_first(value)) is not NotImplemented:
            return reduced
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if kind is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _make_cached_function, (value.__wrapped__, value.cache_parameters())
        if kind is Block or kind is Descriptor:
            self._attached.append(value)
            return _attachment, (len(self._attached) - 1,)
        if kind is Payload:
            self._classes |= value.classes
        elif issubclass(kind, BaseException):
            return _reduce_exception(value)
        elif hasattr(kind, "__dlpack_device__") and _is_on_gpu(value):
            # Its pickle would start CUDA in the process that loaded it.
            raise TypeError(
                f"this {kind.__name__} is in GPU memory. Send ga.share(x) in its place, or copy it "
                "to the host first."
            )
        elif reduce := reducers.get((kind.__module__, kind.__name__)):
            return reduce(value)
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduced = super().reducer_override(function)
        if reduced is not NotImplemented:
            self.by_value.append(function)
            if function.__module__ == "__main__" and function.__qualname__.isidentifier():
                return _make_script_function, (function.__qualname__, *reduced[:2]), *reduced[2:]
        elif str(function.__module__).startswith(("cloudpickle.", "gpuactors.")):
            _helpers[id(function)] = function
        return reduced

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, args, state, _, _, fill = reduced
        skeleton = (
            _find_class,
            (make, args[:-2], self._ids.get(cls) or _tracking_ids.get(cls, args[-2]), args[-1]),
        )
        if cls in self._known:
            return skeleton
        if cls not in copies:
            _originals.add(cls)
        self.by_value.append(cls)
        self._classes.add(cls)
        return *skeleton, (fill, state), None, None, _fill_copy


def _attachment(index: int) -> Block | Descriptor:
    return loading.get().attached[index]


@contextlib.contextmanager
def classes_apart() -> Iterator[None]:
    """Give this thread its own copies, whose attributes no other thread's call changes."""
    _this_thread.by_id = weakref.WeakValueDictionary()
    _this_thread.in_main = weakref.WeakValueDictionary()
    try:
        yield
    finally:
        vars(_this_thread).clear()


def _find_class(make: Callable[..., type], args: Any, tracking_id: str, extra: object) -> type:
    if (shared := shared_classes.get(tracking_id)) is not None:
        return shared
    own: dict[str, type] | None = getattr(_this_thread, "by_id", None)
    cls = make(*args, tracking_id, extra) if own is None else own.get(tracking_id)
    if cls is None:
        assert own is not None
        cls = own[tracking_id] = make(*args, None, extra)
        _tracking_ids[cls] = tracking_id
    return cls


def _fill_copy(
    cls: type, filling: tuple[Callable[..., object], tuple[Mapping[str, object], object]]
) -> None:
    fill, state = filling
    if (payload := loading.get(None)) is not None:  # A bare outcome has none, and needs none.
        payload.classes |= {cls}
    if cls in _originals or cls in service_classes:
        return
    for name in copies.get(cls, ()):
        if name not in state[0] and name in vars(cls):
            delattr(cls, name)
    fill(cls, state)
    copies[cls] = tuple(state[0])
    if cls.__module__ == "__main__":
        _script_classes[cls.__qualname__] = _put_in_main(cls.__qualname__, cls)


def _make_script_function(name: str, make: Callable[..., Any], args: Any) -> Any:
    return _put_in_main(name, make(*args))


def _make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    """Its own pickle only names it. The copy begins with an empty cache."""
    made = _in_main.get(name := function.__qualname__)
    if getattr(made, "__wrapped__", None) is function:  # A recursive one comes here twice.
        return made
    return _put_in_main(name, functools.lru_cache(**parameters)(function))


def _put_in_main(name: str, copy: Any) -> Any:
    _in_main[name] = getattr(_this_thread, "in_main", {})[name] = copy
    return copy


def find_in_main(name: str) -> object:
    """A child's `__main__.__getattr__`, so that plain pickle finds what came from the script."""
    for found in getattr(_this_thread, "in_main", {}).get(name), _in_main.get(name):
        if found is not None:
            return found
    raise AttributeError(f"module '__main__' has no attribute {name!r}")


def _reduce_code(code: types.CodeType) -> Any:
    """Both ends are the same Python. This is faster, and keeps the file's name for tracebacks."""
    # A tool may have put any object among its constants. marshal refuses most, and makes bytes of
    # those that have a buffer.
    with contextlib.suppress(ValueError):
        if marshal.loads(data := marshal.dumps(code)) == code:
            return marshal.loads, (data,)
    return NotImplemented


def _is_on_gpu(array: Any) -> bool:
    try:
        return array.__dlpack_device__()[0] in _DLPACK_CUDA
    except Exception:
        return False  # Not an array that DLPack can describe. Its own pickling decides.


def _reduce_exception(error: BaseException) -> Any:
    """Avoid the class's constructor, which often does not take the exception's own `args`."""
    kind = type(error)
    if not all(
        isinstance(hook, types.MethodDescriptorType) and hook.__objclass__.__module__ == "builtins"
        for hook in (kind.__reduce__, kind.__reduce_ex__)
    ):
        return NotImplemented
    reduced: Any = error.__reduce__()
    _, args, *rest = reduced
    state: Any = object.__getstate__(error)
    slots = state[1] if isinstance(state, tuple) else {}
    attributes = {**(rest[0] if rest else {}), **slots}
    return bare_exception, (kind, args), attributes, None, None, _set_attributes


def bare_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = base.__new__(kind, *args)
    except TypeError:
        return kind(*args)  # A native class, with a layout of its own.
    with contextlib.suppress(TypeError):
        base.__init__(error, *args)
    return error


def _set_attributes(error: BaseException, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
