"""What a pool asks of the place where a device's jobs run."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import attrs

from ....actors import Call, DeadlockError, DeviceId, DeviceNotFoundError, Iteration
from ....actors.lowlevel import overridden_in, tasks
from ...backend._protocol import visible_devices
from ...gpu._devices import DeviceInfo, devices, find_device
from .._job import Batch, Job

if TYPE_CHECKING:
    from ....actors.processes import Template
    from ....actors.wire import ServiceCopy


class AttemptResult(enum.Enum):
    """How one run of a job ended."""

    FINISHED = enum.auto()  # It returned or raised.
    YIELDS = enum.auto()  # It made a generator. The value steps that, with `next` and `close`.
    NOT_BEGUN = enum.auto()  # Its device was lost first, so it goes elsewhere at no cost.
    CRASHED = enum.auto()  # Its process died. It, or any job beside it, may be the cause.
    TIMED_OUT = enum.auto()  # Its process was stopped, because it passed its run limit.
    INTERRUPTED = enum.auto()  # Someone asked its processes to stop, so it is not run again.


FINISHED, YIELDS, NOT_BEGUN, CRASHED, TIMED_OUT, INTERRUPTED = AttemptResult
Attempt = tuple[Any, BaseException | None, AttemptResult]  # The value, the error, and how it ended.


@attrs.frozen(kw_only=True)
class DeviceConfig:
    """What a pool asks of each of its devices. `slots` is the user's `jobs_per_device`."""

    service: type | None = None
    args: tuple[Any, ...] = ()
    slots: int = 1
    width: int = 1  # The slots of the whole pool, among which new processes share the cores.
    start_limit: float | None = None
    copy: ServiceCopy | None = None  # Of the service and its args, for worker processes.
    template: Template | None = None  # Where its processes come from, if they are forked.
    infos: dict[str, DeviceInfo] = attrs.Factory(dict)  # Of the open devices, for jobs of several.
    overridden: dict[int, str] = attrs.field(init=False)  # Which methods the service replaces.

    @overridden.default
    def _find_overridden(self) -> dict[int, str]:
        return {} if self.service is None else overridden_in(self.service)


def find_devices(
    named: list[Any], every_gpu: Callable[[], list[DeviceInfo]] = devices
) -> list[DeviceId]:
    """The devices that were named, each once."""
    chosen: list[DeviceId] = []
    for device in named:
        if not (isinstance(device, str) and device == "all"):
            chosen.append(find_device(device))
        elif gpus := every_gpu():
            chosen += [gpu.id for gpu in gpus]
        else:
            raise DeviceNotFoundError(
                f'"all" means every GPU, and none was found; {visible_devices()}. '
                "Check the driver with nvidia-smi, "
                'or run on the CPU by naming host devices: Pool(["host:0", "host:1"]), '
                "or --device host:0,host:1."
            )
    return list(dict.fromkeys(chosen))


def error_of(action: Callable[[], object]) -> BaseException | None:
    try:
        action()
    except BaseException as error:  # Even SystemExit, which would end a worker.
        return error
    return None


class Others(Protocol):
    """Other programs' use of a device. See `OthersWork`."""

    @property
    def memory(self) -> int: ...
    @property
    def is_busy(self) -> bool: ...
    @property
    def holder(self) -> str: ...
    def expire(self) -> None: ...
    def refresh(self, now: float, has_jobs: bool, set_aside: int, last_start: int) -> None: ...


class Executor(abc.ABC):
    """Runs jobs on one device. Several workers may use it at once; one opens and closes it."""

    summary: ClassVar[str]
    copies: ClassVar[bool] = True  # Whether jobs cross to another process, as their `payload`.
    kills: ClassVar[bool] = False  # Whether it can end a job by force.
    is_fresh: ClassVar[bool] = False  # Whether each job has processes of its own, and a `spec`.
    iterates: ClassVar[bool] = True  # Whether it can run a generator.
    gathers: ClassVar[bool] = False  # Whether it takes whole batches.

    def __init__(self, device_id: Any, config: DeviceConfig) -> None:
        """On a cluster, a name stands in for the `DeviceId`."""
        self.device_id, self.name, self.config = device_id, str(device_id), config
        self.machine = ""  # A job's devices all have the same.
        self.memory = 0  # Known once it is open.
        self.ran_out_of_memory = False  # Whether a job has, since memory was last released.
        self.has_left = False  # Whether its fault is that it is no longer there.
        self._reason: BaseException | None = None
        self.others: Others | None = None  # Where they can be seen.

    @abc.abstractmethod
    def open(self) -> None: ...

    @abc.abstractmethod
    def attempt(self, job: Job, slot: int) -> Attempt:
        """Run a job to the end of its device work, within its run limit.

        What it raises is the job's own failure. It uses `job.on_cancel` to hear of a cancellation.
        Attempts that name one `slot`, from 0 to `slots - 1`, run on one thread.
        """

    @abc.abstractmethod
    def close(self) -> None: ...

    def take_turn(self, job: Job, waits: bool) -> bool:
        """Before `attempt`: False if the job cannot have its devices after all.

        With `waits`, another program or claim on them is reason enough.
        """
        return True

    def start_batch(self, batch: Batch, jobs: list[Job], slot: int) -> list[Call[Any]]:
        """Run those of its jobs until the method has returned, and give a call for each."""
        raise NotImplementedError

    def outcome(self, job: Job, call: Call[Any]) -> Attempt:
        """Wait for the call that does the job's work on a service."""
        if (error := call.exception()) is None:
            return call._value, None, FINISHED
        job.has_expired = call._expired
        return None, error, FINISHED

    def replace(self, config: DeviceConfig) -> None:
        """Build that service, switch to it and close the old one; or raise, and change nothing."""
        raise NotImplementedError

    def fault(self) -> BaseException | None:
        """Why it can never run another job, if it cannot. Any thread may ask."""
        return self._reason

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

    def watch_others(self) -> str | None:
        """Set `others`, if it can be. Returns why they cannot be seen, if they should be."""
        return None

    def send_signal(self, number: int, stops: bool) -> None:  # noqa: B027
        """Pass a signal on to its jobs, if they have processes of their own. It does not block."""

    def kill(self) -> None:  # noqa: B027
        """End its jobs by force, without blocking."""

    def _must_release_memory(self, job: Job) -> bool:
        """Whether to free what garbage and caches hold before the job. It is then taken as done."""
        if needed := job.memory > 0 or job.ran_out_of_memory or self.ran_out_of_memory:
            self.ran_out_of_memory = False
        return needed

    def _await_return(
        self, jobs: list[Job], calls: list[Call[Any]], returned: Call[Any]
    ) -> list[Call[Any]]:
        for job, call in zip(jobs, calls, strict=True):
            job.on_cancel(call.cancel)
        try:
            error = returned.exception()
        except DeadlockError as cycle:
            error = cycle
        if error is not None and not calls[-1]._done():
            for call in calls:
                call._fail(error)
        return calls

    def _follow(self, job: Job, call: Call[Any]) -> Attempt:
        """As `outcome`, for a job of its own, which may make a generator."""
        job.on_cancel(call.cancel)
        if self.copies:
            call._wait(None)  # No thread here can hold a child up: skip the search for cycles.
        if type(value := (attempt := self.outcome(job, call))[0]) is not Iteration:
            return attempt
        job.on_cancel(value.cancel)
        return value, None, YIELDS
