"""`gpuactors run`: feeding a job file to a pool, and recording what becomes of each job.

The pool decides what runs where. Its workers write the journal, so that a job's end is recorded
before its device gets another. All else happens on the main thread, from a queue of actions.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import queue
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import attrs

from ...actors import Call, CancelledError, Error
from ..gpu._devices import DeviceInfo, devices
from ..pool import Pool
from ..pool._control import JobControl
from ._job_file import STANDARD_INPUT, BadInput, read_commands, warnings_for
from ._jobs import FAILURES, SUCCESSES, Job, Outcome, number_jobs
from ._journal import Journal
from ._progress import REFRESH, Progress
from ._report import json_report, text_report
from ._text import write

# New jobs that wait in the pool for each that can run. They keep devices from waiting for the main
# thread, and the bound keeps the pool's memory the same for a file of any length. Retries do not
# count, since they may all be waiting for one device.
_JOBS_PER_SLOT = 3
# `timeout` and some launchers signal both a process and its group. Signals that come within this
# many seconds of the first are that same request, and not a second one.
_SAME_SIGNAL = 0.05
_READER_HAS_GONE = errno.EPIPE, errno.EIO  # From a pipe, or from a terminal.


@attrs.frozen(kw_only=True)
class RunOptions:
    """The command line of `gpuactors run`."""

    file: str
    devices: Sequence[str] | None
    gpus: int
    jobs_per_device: int
    memory: int
    retries: int
    run_limit: float | None
    logs: Path | None
    resume: bool
    wait: bool
    json: bool


def run(options: RunOptions) -> int:
    """Run the file's jobs and return the exit status. BadInput means that none was started."""
    commands = read_commands(options.file)
    folder = options.logs or _default_folder(options.file)
    with _kept_warnings() as warnings, _open_pool(options) as pool:
        journal = Journal(folder, resume=options.resume)
        queue_run = QueueRun(pool, options, journal, number_jobs(commands, journal))
        with queue_run.catching_signals():
            queue_run.run(warnings)
    report = json_report if options.json else text_report
    error = write(sys.stdout, "".join(f"{line}\n" for line in report(queue_run.jobs, folder)))
    if error is None or error.errno in _READER_HAS_GONE:
        return queue_run.conclude()
    words = f"cannot write the report: {error.strerror}. {journal.path} has the outcomes."
    write(sys.stderr, f"gpuactors: {words}\n")
    return queue_run.conclude() or 1


class QueueRun:
    def __init__(
        self, pool: Pool[Any], options: RunOptions, journal: Journal, jobs: list[Job]
    ) -> None:
        self.jobs = jobs  # While the pool has a job, only its worker replaces that job's item.
        self._pool = pool
        self._control = JobControl(pool)
        self._options = options
        self._journal = journal
        self._folder = journal.path.parent
        self._progress = Progress(sys.stderr, jobs)
        # People write for bash. Under dash, `cmd &> log` would succeed without waiting for cmd.
        self._shell = shutil.which("bash") or "/bin/sh"
        # Otherwise a Python job's output reaches its log late, or never if the job is killed.
        self._env = {} if "PYTHONUNBUFFERED" in os.environ else {"PYTHONUNBUFFERED": "1"}
        self._actions: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._unsent = (index for index, job in enumerate(jobs) if job.outcome != "skipped")
        self._in_pool = 0
        self._unstarted: set[int] = set()  # Of those in the pool, by index.
        self._started_at: dict[int, float] = {}  # Of the running jobs, by index.
        self._stopping = False
        self._signal: signal.Signals | None = None
        self._signal_passed_on = False
        self._is_recorded = False  # Whether the closed journal has every record.

    # On the main thread.

    def run(self, warnings: list[str]) -> None:
        options, control = self._options, self._control
        try:
            self._announce()
            if options.wait:
                control.wait_for_idle_gpus()
            advice = " --no-wait would start jobs beside it." if options.wait else ""
            slots = len(self._pool.devices) * options.jobs_per_device
            while self._send_jobs(_JOBS_PER_SLOT * slots):
                self._progress.set_occupied(control.busy_gpus(), advice)
                self._show(warnings)
                self._progress.refresh()
                self._do_actions(REFRESH)
            self._pool.close()
            self._do_actions(0)
            self._show(warnings)
        except BaseException:
            control.kill()
            raise
        finally:
            self._is_recorded = self._journal.close()
            self._progress.close()

    def conclude(self) -> int:
        """Say what is left to do, and return the exit status."""
        if not self._is_recorded:
            words = f"{self._journal.path} lacks the last outcomes, so those jobs will run again."
            write(sys.stderr, f"gpuactors: {words}\n")
        elif all(job.outcome in SUCCESSES for job in self.jobs):
            return 0
        write(sys.stderr, "gpuactors: add --resume to run only what has not succeeded.\n")
        return 1 if self._signal is None else 128 + self._signal

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        replaced = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in replaced.items():
                signal.signal(number, handler)

    def _announce(self) -> None:
        names = ", ".join(self._pool.devices)
        skipped = sum(job.outcome == "skipped" for job in self.jobs)
        words = f"{len(self.jobs) - skipped:,} to run on {names}, with logs in {self._folder}."
        if self._options.resume:
            words += f" {skipped:,} succeeded in earlier runs there."
        self._progress.note(words)
        for warning in warnings_for([job.command for job in self.jobs]):
            self._progress.note(warning)

    def _show(self, warnings: list[str]) -> None:
        while warnings:
            self._progress.note(warnings.pop(0))

    def _send_jobs(self, most: int) -> bool:
        """Top up the pool, and say whether it has any job."""
        while len(self._unstarted) < most and not self._stopping:
            if (index := next(self._unsent, None)) is None:
                break
            job = self.jobs[index]
            self._unstarted.add(index)
            try:
                call = self._control.command(
                    [self._shell, "-c", "--", os.fsdecode(job.command.as_bytes())],
                    log=self._folder / job.log_name,
                    env=self._env,
                    on_start=functools.partial(self._on_start, index),
                    on_end=functools.partial(self._on_end, index),
                )
            except OSError as error:  # Its log cannot be a file.
                self._unstarted.discard(index)
                self.jobs[index] = attrs.evolve(job, outcome="failed", error=str(error))
                self._progress.ended(self.jobs[index], is_last_attempt=True)
                continue
            except Error as error:  # No device is left, or the pool has been stopped meanwhile.
                self._stop_because(str(error))
                break
            self._in_pool += 1
            call.add_done_callback(functools.partial(self._post, self._call_ended, index))
            if self._stopping:  # It may have begun just before this job was queued.
                self._control.stop_intake()
        return self._in_pool > 0

    def _do_actions(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._actions.get(timeout=timeout)()
            while True:
                self._actions.get_nowait()()

    def _call_ended(self, index: int, call: Call[Any]) -> None:
        self._in_pool -= 1
        error = call.exception()
        if not (self.jobs[index].attempts or isinstance(error, CancelledError)):
            self._stop_because(str(error))  # The pool had nowhere to run it.

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number)
            self._stop_intake()
            self._post(self._pass_signal_on, self._signal)
        elif self._signal_passed_on and number != signal.SIGHUP:  # A hang-up often comes twice.
            self._control.kill()

    def _pass_signal_on(self, number: signal.Signals) -> None:
        time.sleep(_SAME_SIGNAL)
        self._signal_passed_on = True
        # Programs save on SIGTERM, and rarely on SIGHUP.
        passed = signal.SIGTERM if number == signal.SIGHUP else number
        self._control.send_signal(passed)
        self._progress.note(
            f"stopping: the running jobs were sent {passed.name}, and may take their time to save. "
            "A second Ctrl-C or SIGTERM kills them."
        )

    # On any thread.

    def _post(self, action: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._actions.put(functools.partial(action, *args, **kwargs))

    def _stop_intake(self) -> None:
        self._stopping = True
        self._control.stop_intake()

    def _stop_because(self, reason: str) -> None:
        if not self._stopping:
            self._stop_intake()
            self._post(self._progress.note, f"no more jobs will start: {reason}")

    # On the pool's workers.

    def _on_start(self, index: int, devices: tuple[str, ...], attempt: int) -> None:
        self._unstarted.discard(index)
        old = self.jobs[index]
        job = Job(old.command, old.number, old.attempts + 1, "interrupted", devices)
        self._record("start", job, log=job.log_name)
        if self._stopping:
            raise CancelledError("the run is stopping")
        self.jobs[index] = attrs.evolve(job, log_offset=_mark_attempt(self._folder / job.log_name))
        self._started_at[index] = time.monotonic()
        self._post(self._progress.started, job)

    def _on_end(self, index: int, error: BaseException | None) -> None:
        if (started_at := self._started_at.pop(index, None)) is None:
            return  # `_on_start` refused it.
        outcome, status, words = _result_of(error)
        # A job that saves on a signal and exits with 0 has not finished, and must be resumed.
        if self._signal is not None:
            outcome, words = "interrupted", None
        seconds = round(time.monotonic() - started_at, 3)
        job = self.jobs[index] = attrs.evolve(
            self.jobs[index], outcome=outcome, status=status, error=words, seconds=seconds
        )
        self._record("end", job, outcome=outcome, status=status, error=words, seconds=seconds)
        retried = outcome in FAILURES and job.attempts <= self._options.retries
        self._post(self._progress.ended, job, is_last_attempt=self._stopping or not retried)

    def _record(self, event: str, job: Job, **fields: object) -> None:
        self._journal.append(
            event,
            job=job.number,
            command=job.command.text,
            copy=job.command.copy,
            attempt=job.attempts,
            devices=job.devices,
            **fields,
        )
        if (error := self._journal.error) is not None:
            self._stop_because(f"cannot write {self._journal.path}: {error.strerror}.")


def _default_folder(file: str) -> Path:
    is_named = file != STANDARD_INPUT and os.path.isfile(file)
    return Path(f"{Path(file).stem if is_named else 'jobs'}.logs")


def _every_gpu() -> list[DeviceInfo]:
    if not (gpus := devices()):
        raise BadInput(
            "no NVIDIA GPU was found; `gpuactors doctor` says why. To run two jobs at a time on "
            "the CPU, add --device host:0,host:1"
        )
    return gpus


@contextlib.contextmanager
def _open_pool(options: RunOptions) -> Iterator[Pool[Any]]:
    with contextlib.ExitStack() as stack:
        try:
            pool = Pool(
                options.devices or _every_gpu(),
                isolation="job",
                retries=options.retries,
                jobs_per_device=options.jobs_per_device,
            )
            stack.enter_context(pool)
            pool = pool.options(
                gpus=options.gpus, memory=options.memory, run_limit=options.run_limit
            )
        except (Error, ValueError) as error:
            raise BadInput(str(error)) from error
        yield pool


class _KeepingHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _kept_warnings() -> Iterator[list[str]]:
    """The library's warnings, which would otherwise land in the middle of the live display."""
    logger, handler = logging.getLogger("gpuactors"), _KeepingHandler()
    logger.addHandler(handler)
    try:
        yield handler.messages
    finally:
        logger.removeHandler(handler)


def _mark_attempt(log: Path) -> int:
    """Set earlier attempts' output apart, and return the offset at which the next one's begins."""
    # If the log cannot be written, the attempt fails with that error when the pool opens it.
    with contextlib.suppress(OSError):
        if log.stat().st_size:
            with open(log, "a") as file:
                file.write(f"\n--- gpuactors: started again at {time.strftime('%F %T')} ---\n")
            return log.stat().st_size
    return 0


def _result_of(error: BaseException | None) -> tuple[Outcome, int | None, str | None]:
    """An attempt's outcome, its status, and why it failed if it has no status."""
    if error is None:
        return "succeeded", 0, None
    if isinstance(error, subprocess.CalledProcessError):
        return "failed", error.returncode, None
    if isinstance(error, TimeoutError) and error.errno is None:
        return "timed_out", None, "it ran for longer than --run-limit"
    return "failed", None, str(error)
