"""What a pool asks of the place where a device's jobs run."""

from __future__ import annotations

import abc
import contextlib
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from ...actors import Call, DeviceId, DeviceNotFoundError, OutOfMemoryError
from ...actors.lowlevel import PickleMemo, tasks
from ..backend._protocol import visible_devices
from ..gpu._devices import devices, find_device

if TYPE_CHECKING:
    from ...actors.lowlevel import Template

Task = tasks.Task
# How the frameworks and their libraries say it, where they have no class for it.
_OUT_OF_MEMORY_WORDS = "out of memory", "resource_exhausted", "_alloc_failed"


class AttemptResult(enum.Enum):
    """How one run of a job ended."""

    FINISHED = enum.auto()  # It returned or raised.
    RETRY_FREE = enum.auto()  # Something else cut it short, so running it again costs no retry.
    CRASHED = enum.auto()  # Its process died. It, or any job beside it, may be the cause.
    TIMED_OUT = enum.auto()  # Its process was killed, because it passed its run limit.


FINISHED, RETRY_FREE, CRASHED, TIMED_OUT = AttemptResult
Attempt = tuple[Any, BaseException | None, AttemptResult]  # The value, the error, and how it ended.


@attrs.frozen
class DeviceConfig:
    """What a pool asks of each of its devices. `slots` is the user's `jobs_per_device`."""

    service: type | None
    args: tuple[Any, ...]
    slots: int
    start_limit: float | None
    template: Template | None = None  # Where its processes come from, if they are forked.


def find_devices(named: list[Any]) -> list[DeviceId]:
    """The devices that were named, each once."""
    chosen: list[DeviceId] = []
    for device in named:
        if not (isinstance(device, str) and device == "all"):
            chosen.append(find_device(device))
        elif gpus := devices():
            chosen += [gpu.id for gpu in gpus]
        else:
            raise DeviceNotFoundError(
                f'"all" means every GPU, and none was found; {visible_devices()}. '
                "Check the driver with nvidia-smi, "
                'or run on the CPU by naming host devices: Pool(["host:0", "host:1"]).'
            )
    return list(dict.fromkeys(chosen))


def error_of(action: Callable[[], object]) -> BaseException | None:
    try:
        action()
    except BaseException as error:  # Even SystemExit, which would end a worker.
        return error
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it, or an error behind it, says that memory ran out, in any library's words."""
    seen: dict[int, BaseException] = {}
    cause: BaseException | None = error
    with contextlib.suppress(Exception):  # The user's exception may refuse to be read.
        while cause is not None and id(cause) not in seen:
            seen[id(cause)] = cause
            if isinstance(cause, OutOfMemoryError | MemoryError):
                return True
            if any(words in str(cause).lower() for words in _OUT_OF_MEMORY_WORDS):
                return True
            cause = cause.__cause__ or cause.__context__
    return False


class Executor(abc.ABC):
    """Runs jobs on one device. Several workers may use it at once; one opens and closes it."""

    summary: str
    kills: bool  # Whether it can end a job by force.

    def __init__(self, device_id: DeviceId, config: DeviceConfig) -> None:
        self.device_id = device_id
        self.name = str(device_id)
        self.config = config
        self.memory = 0  # Known once it is open.
        self.ran_out_of_memory = False  # Whether a job has, since `release_memory`.
        self._sent: dict[Call[Any], Call[Any]] = {}  # The call on a service, by its job's call.

    @abc.abstractmethod
    def open(self) -> None: ...

    @abc.abstractmethod
    def attempt(
        self, task: Task, slot: int, limit: float | None, memo: PickleMemo | None
    ) -> Attempt:
        """Run a job to the end of its device work, in at most `limit` seconds. It does not raise.

        Attempts that name one `slot`, from 0 to `slots - 1`, run on one thread.
        """

    @abc.abstractmethod
    def release_memory(self, name: str, run_limit: float | None, slot: int) -> Attempt:
        """Free what garbage and caches hold where jobs run, for the job of that name."""

    @abc.abstractmethod
    def fault(self) -> BaseException | None:
        """Why it can never run another job, if it cannot. Any thread may ask."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def restarts(self) -> int:
        return 0

    def serves(self, task: tasks.RunningTask) -> bool:
        """Whether that is a call on its service, in this process."""
        return False

    def recover(self) -> None:  # noqa: B027
        """Wait until the next process serves, or there is to be none."""

    def expect_close(self) -> None:  # noqa: B027
        """From now on, replace a lost process only for a job. It does not block."""

    def probe(self) -> Call[Any] | None:
        """After another device's fault: a command that fails if this device was lost too."""
        return None

    def kill(self) -> None:  # noqa: B027
        """End its jobs by force, without blocking."""

    def recall(self, task: Task) -> None:
        """Pass a cancellation on."""
        if (call := self._sent.get(task.call)) is not None:
            call.cancel()

    def _follow(self, task: Task, call: Call[Any]) -> BaseException | None:
        self._sent[task.call] = call
        try:
            if task.call._cancel_requested:  # Read after the store, so `recall` misses none.
                call.cancel()
            if self.kills:
                call._wait(None)  # No thread here can hold a child up: skip the search for cycles.
            return call.exception()
        finally:
            del self._sent[task.call]
