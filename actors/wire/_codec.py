"""Copying values, calls and services for another process, as they are at the calling line."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import importlib
import itertools
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from gpuactors._native import is_plain

from .._core import _notifier
from .._core._inspection import text_of
from . import _pickler
from ._payload import INLINE_BYTES, NONE, Payload
from ._pickler import Pickler
from ._reducers import Reducer
from ._watch import ABSENT, Key, Snapshot, globals_read_by

_CONSTANTS = frozenset([type(None), bool, int, float, str, bytes])

_by_value_modules = cloudpickle.cloudpickle.list_registry_pickle_by_value
_SLOW_TO_COMPARE = 1 << 18  # Bytes.

_Assignment = tuple[int, str, int, Payload | bytes | None]
"""Which class or function, the attribute or global, a version, and the value unless deleted."""

# In a process that has loaded a service: it, what came whole with it, and for each assignment that
# is in force, its version and the value that the service came with.
_service: Any = None
_senders_classes: set[type] = set()  # Those of the service's that whoever calls it is sure to have.
_owners: list[Any] = []
_applied: dict[Key, tuple[int, object]] = {}


def pack(
    value: object,
    what: str,
    service: ServiceCopy | None = None,
    reply_to: Payload | None = None,
    reached: dict[int, object] | None = None,
) -> Payload:
    """Copy a value, or raise a TypeError that says `what` could not be sent.

    Args:
        service: The one that the receiver has loaded, whose classes and methods are only named.
        reply_to: A payload from the receiver, which must keep it until this one is loaded.
        reached: Is given the objects that were copied with the value, by their ids.
    """
    if is_plain(value, INLINE_BYTES) and len(data := pickle.dumps(value, 5)) <= INLINE_BYTES:
        return Payload(data)
    with _sending(what):
        if reply_to is not None:
            return _copy_reply(value, reply_to.classes | _senders_classes)
        pickler = Pickler(service._known, service._reduce, service._ids) if service else Pickler()
        payload = pickler.copy(value)
        if reached is not None:
            reached.update({key: found for key, (_, found) in pickler.memo.copy().items()})
        return payload


def _copy_reply(value: object, known: frozenset[type]) -> Payload:
    pickler = Pickler(known)
    try:
        return pickler.copy(value)
    except Exception:
        # A class of the receiver's may have gained an attribute here that cannot be pickled.
        if not (theirs := {one for one in pickler.by_value if one in _pickler.copies}):
            raise
        return _copy_reply(value, known | theirs)


@contextlib.contextmanager
def _sending(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise  # The machine's limit, not the value's fault.
    except Exception as error:
        raise TypeError(f"{what} cannot be sent to another process: {text_of(error)}") from error


def pack_call(
    fn: Callable[..., Any] | Payload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    name: str,
    service: ServiceCopy | None = None,
) -> Payload:
    """Copy a call. Many calls may share one copy of `fn`, from `pack`, which is much faster."""
    sent: object = fn
    classes = None
    if type(fn) is Payload:
        sent, classes = fn.bare(), fn.classes
    elif type(fn) is types.FunctionType:
        sent = (service and service._methods.get(fn)) or _reference_to(fn) or fn
    assignments = () if service is None else service._assignments()
    payload = pack((sent, args, kwargs, assignments), f"{name}, or one of its arguments,", service)
    if classes:
        payload.classes |= classes
    return payload


def pack_item(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, service: ServiceCopy
) -> Payload | bytes:
    """As `pack_call`, for a batch. The usual request needs no more than its pickle."""
    if (method := service._methods.get(fn)) is not None:
        call = method, args, kwargs, service._assignments()
        if is_plain(call, INLINE_BYTES // 4):  # A character may take four bytes.
            return pickle.dumps(call, 5)
    return pack_call(fn, args, kwargs, name, service)


def _reference_to(fn: types.FunctionType) -> str | None:
    """Where a function can be imported from, which is quicker to send and to find than a pickle."""
    module, name = fn.__module__, fn.__qualname__
    if module == "__main__" or module not in sys.modules or _by_value_modules():
        return None
    return f"{module}:{name}" if _member_of(sys.modules[module], name) is fn else None


def _member_of(owner: Any, name: str) -> Any:
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner


def _function_at(reference: str) -> Any:
    module, _, name = reference.rpartition(":")
    if not module:
        return _method(name)
    if (fn := _member_of(importlib.import_module(module), name)) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r} in this process")
    return fn


def load_call(payload: Payload) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Load it just before it runs, since this sets the attributes of a script's classes."""
    fn, args, kwargs, assignments = payload.load()
    if assignments or _applied:
        _apply(assignments)
    if type(fn) is str:
        return _function_at(fn), args, kwargs
    if type(fn) is bytes or type(fn) is Payload:
        shared = Payload.of(fn)
        fn = shared.load()
        payload.classes |= shared.classes
    return fn, args, kwargs


def by_pickle(value: object) -> bytes:
    """Equal for two values only if their copies would be alike."""
    copy = pack(value, "a key or keyword of a batched call")
    if copy.attached:
        return os.urandom(16)
    digest = hashlib.sha256()
    for block in copy.blocks():
        digest.update(block.view())
    return digest.digest()


def is_constant(value: Any) -> bool:
    """True only if nothing can change it."""
    items = value if type(value) is tuple else (value,)
    return all(type(item) in _CONSTANTS for item in items)


class Blueprint(NamedTuple):
    """What a process builds its service from. In a change, the parts left out stay as they are.

    Attributes:
        args: The `payload` of the last copy that had any.
        latest: That of the last copy.
    """

    service: Payload | None = None
    args: Payload | None = None
    latest: Payload | None = None

    def over(self, earlier: Blueprint) -> Blueprint:
        return Blueprint(*(mine or theirs for mine, theirs in zip(self, earlier, strict=True)))


class ServiceCopy:
    """A service's class and arguments, from which any number of processes can build it.

    The classes and globals that come with a script's service are that process's own from then on,
    so that the service can keep state in them. What the sender changes in them goes with its calls.

    Attributes:
        reducers: For further types, in what is sent to this service.
        change: The part of its `blueprint` that it did not take from the one that it replaces.
        args: If it is shared, a copy of them alone.
    """

    service_type: type

    def __init__(self, service: type, args: tuple[Any, ...], shared_as: str | None = None) -> None:
        """A service that is shared may have been built by another process, under that name.

        So it gets none of this one's changes, and its classes are known by their names.
        """
        self._shared_as, self.args = shared_as, NONE
        self._ids: dict[type, str] = {}
        self.reducers: dict[type, Reducer] = {}
        self.blueprint = Blueprint()
        self._methods: dict[object, str] = {}
        self._by_value: list[Any] = []
        self._versions = itertools.count()
        check_service(service, args)
        self._take(service, args)

    def replaced(self, service: type | None, args: tuple[Any, ...] | None) -> ServiceCopy:
        """With another class, other args or both. Its process loads calls packed for this too."""
        check_service(
            self.service_type if service is None else service, () if args is None else args
        )
        successor = copy.copy(self)
        successor._take(service, args)
        return successor

    def _take(self, given: type | None, args: tuple[Any, ...] | None) -> None:
        service: type = given or self.service_type
        self.service_type = service
        earlier = self._by_value
        with _sending(f"{service.__qualname__}, or one of its args,"):
            if self._shared_as is not None:
                classes = Pickler().copy((service, args)).classes
                self._ids = self._ids | {c: f"{self._shared_as} {c.__qualname__}" for c in classes}
                _pickler.shared_classes.update({self._ids[cls]: cls for cls in classes})
                self.args = Pickler(ids=self._ids).copy(tuple(args or ()))
            pickler = Pickler(ids=self._ids)
            # By the time that the pickler reaches that list, it is complete.
            self.payload = pickler.copy((given, tuple(args or ()), earlier, pickler.by_value))
            alone = None if given is None else Pickler(ids=self._ids).copy(given)
        self.change = Blueprint(alone, None if args is None else self.payload, self.payload)
        self.blueprint = self.change.over(self.blueprint)
        self._methods = self._methods | dict(_methods_of(service, self.payload.classes))
        is_shared = self._shared_as is not None
        self._known = frozenset() if is_shared else self.payload.classes
        self._by_value = [] if is_shared else _joined(earlier, pickler.by_value)
        self._globals = globals_read_by(self._by_value, vars(service).get("__init__"))
        self._seen: tuple[Snapshot | None, tuple[_Assignment, ...]] = (seen := self._look(), ())
        for (_, name), one in seen.copies.items():
            if one and (size := sum(block.size for block in one.blocks())) > _SLOW_TO_COMPARE:
                _notifier.log.warning(
                    "every call of %s compares the %.1f MB of %s, in case the script has changed "
                    "it. To spare that, pass it in args, or read it only in __init__.",
                    *(service.__qualname__, size / 1e6, name),
                )

    def as_now(self) -> ServiceCopy:
        """For calls that are packed later, and must bring the changes up to this line alone."""
        frozen = copy.copy(self)
        frozen._seen = None, self._assignments()
        return frozen

    @property
    def version(self) -> int:
        """Of the script's changes, as the last call brought them. A batch can have only one."""
        return max(one[2] for one in changes) + 1 if (changes := self._seen[1]) else 0

    def _look(self) -> Snapshot:
        # The snapshot must not hold this object, whose payload would then wait for a collection.
        compared = functools.partial(_to_compare, self.payload.classes, self.reducers)
        return Snapshot(self._by_value, self._globals, compared)

    def _reduce(self, value: Any) -> Any:
        if type(value) is types.FunctionType and (name := self._methods.get(value)) is not None:
            return _method, (name,)
        reduce = self.reducers.get(type(value))
        return NotImplemented if reduce is None else reduce(value)

    def _assignments(self) -> tuple[_Assignment, ...]:
        """All since the copy was made, as the receiver may have been built only just now."""
        seen, assignments = self._seen
        if seen is None or seen.is_current():
            return assignments
        now = self._look()
        latest = {assignment[:2]: assignment for assignment in assignments}
        for (index, name), value in now.changes_since(seen):
            what = f"the new value of {name}, which {self.service_type.__qualname__} uses,"
            packed = None if value is ABSENT else pack(value, what, self).bare()
            latest[index, name] = index, name, next(self._versions), packed
        self._seen = now, (assignments := tuple(latest.values()))
        return assignments


def check_service(service: object, args: object) -> None:
    if not isinstance(service, type):
        raise TypeError(f"{service!r} is not a class. A child has to build the service itself.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple, not {args!r}. For one argument, write args=(x,).")


def _joined(earlier: list[Any], later: list[Any]) -> list[Any]:
    """The earlier ones keep their indices, which assignments give."""
    return list({id(one): one for one in (*earlier, *later)}.values())


def _to_compare(
    known: frozenset[type], reducers: dict[type, Reducer], value: Any
) -> Payload | None:
    """A copy that is never loaded. Functions go by identity, since their code's pickle can vary."""

    def reduce(part: Any) -> Any:
        is_code = type(part) is types.FunctionType or type(part) in reducers
        return (int, (id(part),)) if is_code else NotImplemented

    try:
        if is_plain(value, INLINE_BYTES):
            return Payload(pickle.dumps(value))
        return Pickler(known, reduce).copy(value)
    except Exception:
        return None


def _methods_of(service: type, by_value: frozenset[type]) -> Iterator[tuple[object, str]]:
    """The functions that the receiver's class is sure to have, with their names."""
    owners = {name: owner for owner in reversed(service.__mro__) for name in vars(owner)}
    for name, owner in owners.items():
        if isinstance(member := vars(owner)[name], types.FunctionType) and (
            owner in by_value or member.__qualname__ == f"{owner.__qualname__}.{name}"
        ):
            yield member, name


def load_service(blueprint: Blueprint, is_shared: bool) -> tuple[type, tuple[Any, ...]]:
    """Its class and arguments. A process loads only one."""
    global _service
    service, with_args, latest = blueprint
    if service is None or with_args is None or latest is None:
        raise ValueError("a change alone builds no service")
    _service = service.load()
    if is_shared:  # The args may come from a client with an older class of the same name.
        _pickler.service_classes.update(service.classes)
    args = with_args.load()[1] if with_args is not latest else None
    _, latest_args, *owners = latest.load()
    _owners[:] = _joined(*owners)
    _pickler.service_classes.update(service.classes | with_args.classes | latest.classes)
    _senders_classes.update(() if is_shared else _pickler.service_classes)
    return _service, latest_args if args is None else args


def find_script_classes() -> None:
    """In a child, let plain `pickle` and `torch.save` find what came from the parent's script."""
    vars(sys.modules["__main__"])["__getattr__"] = _pickler.find_in_main


def _method(name: str) -> Any:
    return getattr(_service, name)


def _apply(assignments: tuple[_Assignment, ...]) -> None:
    """Put exactly these in force. A call may run after one that was sent later."""
    for key in _applied.keys() - {assignment[:2] for assignment in assignments}:
        _assign(*key, _applied.pop(key)[1])
    for index, name, version, packed in assignments:
        applied = _applied.get((index, name))
        if applied is None or applied[0] != version:
            replaced = _assign(index, name, ABSENT if packed is None else Payload.of(packed).load())
            _applied[index, name] = version, replaced if applied is None else applied[1]


def _assign(index: int, name: str, value: object) -> object:
    """Returns the value that it replaces."""
    if isinstance(owner := _owners[index], type):
        replaced = vars(owner).get(name, ABSENT)
        if value is not ABSENT:
            setattr(owner, name, value)
        elif replaced is not ABSENT:
            delattr(owner, name)
    else:
        replaced = owner.__globals__.get(name, ABSENT)
        if value is not ABSENT:
            owner.__globals__[name] = value
    return replaced
