"""Pickling for a child: cloudpickle, with one identity for each class and no device memory."""

from __future__ import annotations

import contextlib
import io
import itertools
import marshal
import pickle
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cloudpickle

from .._handle import DeviceHandle, handle_of
from ._memo import PickleMemo
from ._wire import INLINE_BYTES, Part, Payload

_DLPACK_CUDA = 2, 13  # Device memory, and managed memory.
_ATOMS = frozenset([type(None), bool, int, float, str, bytes])

# cloudpickle sends a class that cannot be imported whole, and refills the receiver's copy every
# time. That would reset its attributes, and give its methods new globals. So each is filled once.
_filled: weakref.WeakSet[type] = weakref.WeakSet()
parent_classes: dict[int, type] = {}
"""In a child, the parent's classes. Each keeps its state here for as long as the parent has it."""
arrived: list[type] = []
"""The parent's classes that the latest request brought."""

# Every pickle of a function names the same few helpers, and cloudpickle is slow to look them up.
_helpers: dict[int, object] = {id(marshal.loads): marshal.loads}

served: list[DeviceHandle[Any]] = []
"""In a child, the handle of its service."""


class SentClass(weakref.ref[type]):
    """A class that went to the child by value, and the number that it has there."""

    __slots__ = ("number",)
    number: int


class Codec:
    """Packs for one peer.

    Attributes:
        known: Classes sent by value that the peer has, and keeps for good.
        methods: The service's functions, which go by name.
        target: In the parent, a weak reference to the Supervisor. Handles to it become the child's.
        dead_classes: Sent classes that the parent no longer has, for the child to forget.
    """

    def __init__(self, target: Callable[[], object] | None = None) -> None:
        self.known: Collection[type] = ()
        self.methods: dict[object, str] = {}
        self.target = target
        self.dead_classes: list[SentClass] = []
        self._sent_classes: weakref.WeakKeyDictionary[type, SentClass] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def pack(self, value: object, known: Collection[type] = ()) -> Payload:
        """Copy a value. `known` are further classes that the peer is sure to have."""
        if _is_plain(value):
            return Payload([pickle.dumps(value, 5)])
        return Payload(*self._split(value, known, INLINE_BYTES))

    def dumps(self, value: object, known: Collection[type] = ()) -> bytes:
        return bytes(self._split(value, known, None)[0][0])

    def pickle_once(self, fn: object, args: object, memo: PickleMemo) -> object:
        """The function's pickle, made once for each memo; or the function, if that will not do.

        Other arguments may be objects that it refers to, and only one pickle keeps them the same.
        """
        if not _is_plain(args):
            return fn
        if memo.pickled is None:
            (first, *buffers), classes = self._split(fn, (), INLINE_BYTES)
            memo.classes.update(classes)
            memo.pickled = b"" if buffers or len(first) > INLINE_BYTES else bytes(first)
        return memo.pickled or fn

    def number_for(self, cls: type) -> int | None:
        """The number under which the child keeps a class. A child's own classes have none."""
        if self.target is None:
            return None
        if (sent := self._sent_classes.get(cls)) is None:
            sent = SentClass(cls, self.dead_classes.append)
            sent.number = next(self._numbers)
            sent = self._sent_classes.setdefault(cls, sent)
        return sent.number

    def _split(
        self, value: object, known: Collection[type], most_in_band: int | None
    ) -> tuple[list[Part], set[type]]:
        """Its pickle, then views of its large buffers; and the classes that went by value."""
        parts: list[Part] = [b""]

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if small := len(view) <= (most_in_band or 0):
                return small
            parts.append(view)
            return False

        file = io.BytesIO()
        classes: set[type] = set()
        try:
            _Pickler(file, self, known, classes, in_band if most_in_band else None).dump(value)
        except Exception:
            # A class of the parent's may have gained an attribute here that cannot be pickled.
            if not (theirs := classes.intersection(parent_classes.copy().values())):
                raise
            return self._split(value, {*known, *theirs}, most_in_band)
        parts[0] = file.getvalue()
        return parts, classes

    def pack_service(self, service: type, payload: object) -> Payload:
        """Pack what every child gets first, so that later payloads need not repeat it."""
        parts, by_value = self._split(payload, (), INLINE_BYTES)
        payload = Payload(parts, by_value)
        self.known = by_value
        owners = {name: owner for owner in reversed(service.__mro__) for name in vars(owner)}
        for name, owner in owners.items():
            member = vars(owner)[name]
            if isinstance(member, types.FunctionType) and (
                owner in by_value or member.__qualname__ == f"{owner.__qualname__}.{name}"
            ):
                self.methods[member] = name
        return payload


def _is_plain(value: Any, depth: int = 2) -> bool:
    """Whether it is small and needs none of our pickler, which is slow to set up."""
    kind = type(value)
    if kind is tuple and depth and len(value) <= 8:
        for item in value:  # A loop is quicker than `all`.
            if type(item) not in _ATOMS and not _is_plain(item, depth - 1):
                return False
        return True
    return kind in _ATOMS or (kind is dict and not value)


def unpack(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        codec: Codec,
        known: Collection[type],
        classes: set[type],
        in_band: Callable[[pickle.PickleBuffer], bool] | None,
    ) -> None:
        super().__init__(file, 5, in_band)
        self._codec = codec
        self._known = known
        self._classes = classes

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _helpers:
            return NotImplemented
        kind = type(value)
        if kind is types.FunctionType:
            if (name := self._codec.methods.get(value)) is not None:
                return method, (name,)
            return self._reduce_function(value)
        if kind is types.CodeType:
            return _reduce_code(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if issubclass(kind, BaseException):
            return _reduce_exception(value)
        if kind is DeviceHandle and (target := self._codec.target) and value._target is target():
            return _own_handle, (value._cast, value._timeout)
        if hasattr(kind, "__dlpack_device__") and _is_on_gpu(value):
            # Its pickle would start CUDA in the process that loaded it.
            raise TypeError(f"this {kind.__name__} is in GPU memory; copy it to the host first")
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduced = super().reducer_override(function)
        if reduced is NotImplemented and str(function.__module__).startswith("cloudpickle."):
            _helpers[id(function)] = function
        return reduced

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if cls in self._codec.known or cls in self._known:
            return reduced[:2]
        _filled.add(cls)
        self._classes.add(cls)
        make, args, state, _, _, fill = reduced
        return make, args, (fill, state, self._codec.number_for(cls)), None, None, _fill_once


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


def _fill_once(
    cls: type, filling: tuple[Callable[[type, object], object], object, int | None]
) -> None:
    fill, state, sent = filling
    if cls not in _filled:
        fill(cls, state)
        _filled.add(cls)
    if sent is not None:
        parent_classes[sent] = cls
        arrived.append(cls)


def method(name: str) -> Any:
    return getattr(served[0].service_id.service_type, name)


def _own_handle(cast: Callable[[Any], Any] | None, timeout: float | None) -> DeviceHandle[Any]:
    return handle_of(served[0]._target, cast=cast, timeout=timeout)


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
