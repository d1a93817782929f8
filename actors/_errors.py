"""Every error the library raises, apart from built-in ones."""

from __future__ import annotations

from collections.abc import Sequence


class Error(Exception):
    """The base of the library's errors."""


class ClosedError(Error):
    """The service was closed, or belongs to the process that this one was forked from."""


class ServiceExistsError(Error):
    """The registry already holds this service, made another way."""


class ReentrancyError(Error):
    """A call on a mutex handle was made from inside a call on the same service."""


class DeadlockError(Error):
    """The wait could never end."""


class OverloadedError(Error):
    """The mailbox is full and the device was opened with `on_full="raise"`."""


class CancelledError(Error):
    """The call was cancelled."""


class DeviceNotFoundError(Error):
    """There is no such device, or no driver to reach it with."""


class CompileError(Error):
    """Source could not be compiled or loaded. `log` is the compiler's own output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message, log)
        self.log = log

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.log}".rstrip()


class LaunchError(Error):
    """A launch or copy was refused. `code`, such as "E1004", is stable across releases."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return f"{self.args[0]} [{self.code}]"


class OutOfMemoryError(Error):
    """An allocation failed. Only it, and work that needed it, fail."""


class DeviceFaultError(Error):
    """The device faulted and is lost to this process.

    Attributes:
        cause: The first error the device reported.
        suspects: The kernels that were in flight, oldest first.
    """

    def __init__(self, message: str, cause: str = "", suspects: Sequence[str] = ()) -> None:
        super().__init__(message, cause, tuple(suspects))
        self.cause = cause
        self.suspects = tuple(suspects)

    def __str__(self) -> str:
        return str(self.args[0])


class WorkerLostError(Error):
    """The process that ran the call died."""
