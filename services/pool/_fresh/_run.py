"""One attempt at a job, from the start of its processes until the last has gone.

One thread drives it, and acts on cancellations, signals and limits between short waits.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import math
import os
import select
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ....actors import CancelledError, Error, WorkerLostError
from ....actors.lowlevel import notifier
from ....actors.processes import (
    FIRST_START_PATIENCE,
    HELPERS_PATIENCE,
    Environment,
    outlast,
    running_time,
)
from ...cuda._usage import PeakMemory
from ...gpu._devices import DeviceInfo
from .._spec import JobRelay, JobSpec, current_environment
from ._placement import Placement, reserved_port

if TYPE_CHECKING:
    from ....actors.processes import Child, Template
    from .._claims import Claim

_POLL_SECONDS = 0.05
_SAMPLE_SECONDS = 1.0
# A signal that goes to every process reaches them one by one. Waiting shows whether this one did.
_SIGNAL_DELAY = 0.2
# Of one core. What a job leaves running is at work if it uses more, and else a server or monitor.
# It is low because a program that sleeps while its GPU computes uses little.
_BUSY_SHARE = 0.02


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def prepare_template(
    template: Template, device: DeviceInfo, slots: int, is_wanted: Callable[[], bool]
) -> None:
    """As a pool opens: do the template's imports, and raise if one fails."""
    placement = Placement([device], slots, {})
    variables = placement.with_share_of_cores(current_environment().variables)
    with reserved_port() as port:
        trial = placement.variables(0, port) | placement.rank_variables(0, 0, variables)
        outlast(lambda: template.prepare(is_wanted, variables, trial), FIRST_START_PATIENCE)


class JobRun(abc.ABC):
    """Any thread, or a signal handler, may call `stop`, `send_signal` and `kill`.

    Args:
        slots: How many jobs the pool runs at once.
        cancelled: Says whether the job's caller has asked for it to stop.
        claimed: The `variables` of its claim.

    Attributes:
        status: A program's exit status, once it has ended.
        timed_out: Whether it was stopped at its run limit.
        interrupted: Whether anyone else asked it to stop, whatever its status.
        peak: Set it before `perform`, to have it sampled.
        relay: Set it before `perform`, if the job has one.
    """

    relay: JobRelay | None = None

    def __init__(
        self,
        spec: JobSpec,
        devices: Sequence[DeviceInfo],
        template: Template,
        *,
        slots: int,
        cancelled: Callable[[], bool],
        claimed: Mapping[str, str],
    ) -> None:
        self.status: int | None = None
        self.timed_out = self.interrupted = False
        self.peak: PeakMemory | None = None
        self._sample_at = running_time() + _SAMPLE_SECONDS
        self._spec, self._template, self._cancelled = spec, template, cancelled
        self._placement = Placement(devices, slots, claimed)
        self._children: list[Child] = []
        self._resources = contextlib.ExitStack()
        # What other threads have asked for.
        self._stop_signal: int | None = None
        self._signals: collections.deque[tuple[float, int]] = collections.deque()
        self._is_killed = False
        # The stop, once it has begun.
        self._reason: BaseException | None = None  # Raised in place of the job's own outcome.
        self._to_signal: list[Child] = []
        self._signal_at = self._kill_at = math.inf
        self._grace = spec.options.grace
        self._last_check = running_time()
        self._time_left = math.inf if spec.options.run_limit is None else spec.options.run_limit

    def __str__(self) -> str:
        return f"{self._spec.name} on {self._placement}"

    @abc.abstractmethod
    def perform(self) -> Any:
        """The job's result, once all its processes have gone."""

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Pass on a request to stop. SIGKILL follows after the grace."""
        self._stop_signal = self._stop_signal or number

    def send_signal(self, number: int) -> None:
        """Pass on a signal that is no request to stop, to the programs that handle it."""
        self._signals.append((running_time() + _SIGNAL_DELAY, number))

    def kill(self) -> None:
        self._is_killed = True
        for child in self._children.copy():
            child.kill()

    # Starting.

    @abc.abstractmethod
    def _request_children(self, port: int) -> None:
        """Ask the template for each process, and add it to `_children`."""

    def _start(self) -> None:
        port = self._resources.enter_context(reserved_port())
        outlast(lambda: self._try_to_start(port), FIRST_START_PATIENCE)

    def _try_to_start(self, port: int) -> None:
        try:
            self._check_wanted()
            self._request_children(port)
            for child in self._children:
                self._template.await_start(child, self._check_start)
        except BaseException:
            while self._children:
                self._children.pop().stop()
            raise

    def _check_wanted(self) -> bool:
        self._check_limits()
        if self._is_stopping:
            raise self._reason or self._cancellation()
        return True

    def _check_start(self) -> bool:
        """Raises if the processes that were asked for should be killed, not waited for."""
        return self._check_wanted()

    # Running.

    def _wait(self, sockets: Iterable[Any] = (), seconds: float = _POLL_SECONDS) -> None:
        """Wait a moment for news, and then do whatever is due."""
        poller = select.poll()
        for source in *sockets, *(one for one in self._children if not one.is_known_ended):
            poller.register(source, select.POLLIN)
        poller.poll(seconds * 1000)
        for child in self._children:
            child.has_ended()
        self._attend()
        self._check_limits()
        now = running_time()
        while self._signals and self._signals[0][0] <= now:
            number = self._signals.popleft()[1]
            for child in self._children:
                child.pass_on(number)
        while now >= self._signal_at and self._to_signal:
            number = self._stop_signal or signal.SIGTERM
            self._to_signal.pop().ask_to_stop(number, self._grace, has_begun=self._record_stop())
        if now >= self._kill_at or self._is_killed:
            for child in self._children:
                child.stop()

    def _record_stop(self) -> bool:
        """Called just before the signal. Says whether an earlier process has sent it already."""
        return False

    def _attend(self) -> None:
        """Called between waits."""
        if self.peak is not None and running_time() >= self._sample_at:
            self._sample_at = running_time() + _SAMPLE_SECONDS
            self.peak.sample(lambda pid: any(one.family.includes(pid) for one in self._children))

    @property
    def _is_stopping(self) -> bool:
        return self._kill_at < math.inf

    def _is_cancelled(self) -> bool:
        return self._cancelled()

    def _check_limits(self) -> None:
        now, options = running_time(), self._spec.options
        if options.run_limit is not None and not any(c.is_suspended() for c in self._children):
            self._time_left -= now - self._last_check
        self._last_check = now
        if self._is_killed or self._is_cancelled():
            if not self.timed_out:
                self.interrupted, self._reason = True, self._reason or self._cancellation()
            delay = 0 if self._stop_signal is None else _SIGNAL_DELAY
            self._begin_stop(self._children, options.grace, delay)
        elif self._is_stopping:
            return
        elif self._stop_signal is not None:
            self.interrupted = True
            self._begin_stop(self._children, options.grace, _SIGNAL_DELAY)
        elif self._time_left <= 0:
            self.timed_out = True
            limit = f"its limit of {options.run_limit:g} s"
            self._reason = TimeoutError(f"{self} ran past {limit}, so it was stopped")
            self._begin_stop(self._children, options.grace)
        elif any(child.was_told_to_stop() for child in self._children):
            self.interrupted = True

    def _begin_stop(self, children: Iterable[Child], grace: float, delay: float = 0) -> None:
        """Signal those after the delay, and kill every process after the grace.

        A stop that has begun is only ever brought forward, and only until its signal has gone.
        """
        is_sooner = self._to_signal and running_time() + delay < self._signal_at
        if not self._is_stopping or is_sooner:
            self._to_signal, self._grace = list(children), grace
            self._signal_at = running_time() + delay
            self._kill_at = self._signal_at + grace

    def _cancellation(self) -> CancelledError:
        return CancelledError(f"the job {self._spec.name} was cancelled: it was asked to stop")

    # Ending.

    def _await_leftovers(self) -> None:
        """Once its main programs have ended, wait for what they started."""
        if self._is_stopping or self.interrupted or any(child.status for child in self._children):
            self._begin_stop(self._children, self._spec.options.grace, HELPERS_PATIENCE)
        ended_at = since = running_time()
        pause, cpu_seconds, has_warned = 0.001, math.inf, False
        while any(not child.is_known_ended or child.has_remains() for child in self._children):
            left = [one for child in self._children for one in child.processes()]
            now, names = running_time(), ", ".join(sorted({one.name for one in left}))
            used = sum(one.cpu_seconds for one in left)
            cpu_seconds = min(cpu_seconds, used)
            if left and all(one.is_daemon for one in left) and now - ended_at >= HELPERS_PATIENCE:
                notifier.warn(f"{self} left {names} running as a daemon, which was killed")
                break
            if left and not self._is_stopping and now - since >= max(self._grace, 1):
                if used - cpu_seconds < _BUSY_SHARE * (now - since):
                    self._fail_for(f"{names} idle in the background, which was stopped")
                elif not has_warned:
                    has_warned = True
                    notifier.warn(f"{self} has ended, and waits for what it left at work: {names}")
                since, cpu_seconds = now, used
            self._wait((), pause := min(2 * pause, 4 * _POLL_SECONDS))
        for child in self._children:
            child.has_ended()
            if child.failed_orphans and not self._is_stopping:
                self._fail_for(f"a process in the background, which {child.failed_orphans[0]}")

    def _fail_for(self, leftover: str) -> None:
        advice = "A job must wait for what it starts, or end it, as `wait` and `kill $!` do."
        self._reason = self._reason or Error(f"{self} left {leftover}. {advice}")
        self._begin_stop(self._children, self._spec.options.grace)

    def _raise_if_unfinished(self, error: BaseException | None) -> None:
        """`error` is the job's own."""
        if error := self._reason or error:
            raise error
        if self.interrupted:
            raise self._cancellation()

    def _clean_up(self) -> None:
        with self._resources:
            for child in self._children:
                child.stop()


class CommandRun(JobRun):
    """An attempt at a program.

    Attributes:
        claim: Set it before `perform`, to have it end with the program even if this process is
            stopped by then.
    """

    claim: Claim | None = None

    def perform(self) -> subprocess.CompletedProcess[bytes]:
        try:
            self._start()
            (child,) = self._children
            if self.claim is not None and child.hold(self.claim.descriptors):
                self.claim.release()
            self._wait((), 0 if child.is_known_ended else _POLL_SECONDS)
            while not (child.is_known_ended or child.only_waits()):
                self._wait()
            self._await_leftovers()
        finally:
            self._clean_up()
        # A status would hide a reason that it does not show, such as what the program left running.
        if self._reason is None or self.interrupted:
            self.status = child.status
        argv = list(self._spec.work.argv)
        if self.status is None:
            self._raise_if_unfinished(WorkerLostError(f"{self} {child.describe_end()}"))
        elif self.status:
            self._raise_if_unfinished(subprocess.CalledProcessError(self.status, argv))
        self._raise_if_unfinished(None)
        return subprocess.CompletedProcess(argv, 0)

    def _check_start(self) -> bool:
        """A program runs before the template tells of it, so it is owed its signal and grace."""
        self._check_limits()
        return (running_time() < self._kill_at and not self._is_killed) or self._check_wanted()

    def _request_children(self, port: int) -> None:
        program, placement = self._spec.work, self._placement
        variables = placement.with_share_of_cores(self._spec.environment.variables)
        variables |= placement.variables(self._spec.number, port)
        # torchrun would kill its ranks after 30 s, whatever the grace.
        variables.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(math.ceil(self._grace)))
        for name, value in program.variables.items():
            if value is None:
                variables.pop(name, None)
            elif value != self._spec.environment.variables.get(name):  # Else `env` is a copy.
                variables[name] = value
        if "PET_MASTER_PORT" not in program.variables and "MASTER_PORT" in variables:
            variables["PET_MASTER_PORT"] = variables["MASTER_PORT"]
        variables |= placement.device_variables(0)
        with contextlib.ExitStack() as stack:
            outputs = self.relay.outputs if self.relay else ()
            if program.log and not outputs:
                outputs = [open_log(program.log)]
                stack.callback(os.close, outputs[0])
            place = self._spec.environment._replace(variables=variables)
            self._children.append(self._spawn(program.argv, place, outputs))

    def _spawn(self, argv: Sequence[str], place: Environment, outputs: Sequence[int]) -> Child:
        return self._template.run(argv, place, outputs)
