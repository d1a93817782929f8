"""Exceptions on their way from a child. Whatever cannot cross, the text always does."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback

from .._errors import Error
from ._codec import Codec, bare_exception, unpack
from ._wire import Packet, Parcel


class RemoteTraceback(Exception):
    """The cause of an exception from a child process: its traceback there, as text."""


def pack_error(codec: Codec, error: BaseException) -> Parcel:
    """Pack the exception, and in case that cannot be loaded, its nearest class that can."""
    message = _text_of(error)
    forms = []
    for form in error, *(kind for kind in type(error).__mro__ if issubclass(kind, BaseException)):
        with contextlib.suppress(Exception):
            forms.append(codec.dumps(form))
    trace = "".join(traceback.format_exception(error)).rstrip()
    return codec.pack((f"in process {os.getpid()}\n{trace}", type(error).__name__, message, forms))


def unpack_error(packet: Packet) -> BaseException:
    trace, name, message, forms = unpack(packet.parts())
    error: BaseException = Error(f"{name}: {message}")
    for form in forms:
        with contextlib.suppress(Exception):
            loaded = pickle.loads(form)
            if isinstance(loaded, type):
                text = message if loaded.__name__ == name else f"{name}: {message}"
                loaded = bare_exception(loaded, (text,))
            error = loaded
            break
    return caused_by(error, RemoteTraceback(trace))


def caused_by(error: BaseException, cause: BaseException | None) -> BaseException:
    BaseException.__setattr__(error, "__cause__", cause)  # Its class may be frozen.
    return error


def unsendable(what: str, error: Exception) -> BaseException:
    if isinstance(error, OSError | MemoryError):
        return error  # The machine's limit, not the value's fault.
    message = f"{what} cannot be sent to another process: {_text_of(error)}"
    return caused_by(TypeError(message), error)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<no message>"
