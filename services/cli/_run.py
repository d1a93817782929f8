"""`gpuactors run`: a scheduler in this process, with its signals and what it shows.

The pools' workers store what becomes of each job. All else happens on the main thread, from a queue
of actions.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import logging
import os
import queue
import signal
import stat
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

import attrs

from ..pool._events import JobEnded, JobStarted
from ..queue._dask_client import check_workers
from ..queue._input import STANDARD_INPUT, BadInput, Failure, name_of_file, read_file
from ..queue._job import SUCCESSES, UNFINISHED, QueuedJob
from ..queue._job_file import JobFile, Rewritten
from ..queue._journal import Journal
from ..queue._pools import NoGpu, Pools, open_pool
from ..queue._run_folder import RunFolder, is_public
from ..queue._scheduler import Scheduler
from ._output import OutputWriter
from ._progress import REFRESH, Progress
from ._report import json_report, text_report
from ._text import printable

_NEEDS = "gpus", "memory", "retries", "run_limit", "grace"  # Options that are each line's default.
# `timeout` and some launchers signal both a process and its group. Signals that come within this
# many seconds of the first are that same request, and not a second one.
_SAME_SIGNAL = 0.05
_PASSED_ON = signal.SIGUSR1, signal.SIGUSR2  # As Slurm's warning of a time limit is.
_READER_HAS_GONE = errno.EPIPE, errno.EIO  # From a pipe, or from a terminal.


@attrs.frozen(kw_only=True)
class RunOptions:
    """The command line of `gpuactors run`."""

    file: str
    devices: Sequence[str] | None
    scheduler: str | None
    gpus: int
    jobs_per_device: int
    memory: int
    retries: int
    run_limit: float | None
    grace: float
    stagger: float
    logs: str | None
    resume: bool
    wait: bool
    json: bool


def run(options: RunOptions) -> int:
    """Run the file's jobs and return the exit status. BadInput means that none was started."""
    with contextlib.ExitStack() as stack:
        _handle(stack, _PASSED_ON, lambda *_: None)  # No job can get one yet.
        file = JobFile(name_of_file(options.file), os.getcwd())
        version = _version_of(options.file)  # First, so that no later line is missed.
        lines = file.read(read_file(options.file))
        path = Path(options.logs or _default_folder(options.file))
        # The library's warnings would otherwise land in the middle of the live display.
        notes: list[str] = []
        logger: Any = logging.getLogger("gpuactors")
        logger.addFilter(divert := lambda record: notes.append(record.getMessage()))
        stack.callback(logger.removeFilter, divert)
        with contextlib.closing(pools := Pools(options.stagger)):
            try:
                pool = open_pool(options.devices, options.jobs_per_device, options.scheduler)
            except NoGpu as error:
                advice = "To run two jobs at a time on the CPU, add --device host:0,host:1"
                raise BadInput(f"{error} {advice}") from None
            pools.use(pool).watch_gpus(options.wait)
            if pools.cluster:
                notes += check_workers(pools.cluster, lines)
            folder = RunFolder(path, file.name, {n: getattr(options, n) for n in _NEEDS}, pools)
            notes += folder.open(lines, resume=options.resume, is_public=is_public(options.file))
            del lines
            file_run = FileRun(options, pools, folder, file, version)
            file_run.catch_signals(stack)
            file_run.run(notes)
        return file_run.conclude()


class FileRun:
    def __init__(
        self, options: RunOptions, pools: Pools, folder: RunFolder, file: JobFile, version: object
    ) -> None:
        self._options, self._pools, self._folder = options, pools, folder
        self._file, self._version = file, version
        self._scheduler = Scheduler(folder.store, pools, folder.path)
        self._scheduler.on_event, self._scheduler.on_problem = self._on_event, self._on_problem
        self._journal = Journal(folder.path, folder.store.mode)
        self._output = OutputWriter()
        self._progress = Progress(self._output, sys.stderr)
        self._actions: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._ignored: str | None = None  # Why the lines that were appended do not run.

    # On the main thread.

    def run(self, notes: list[str]) -> None:
        """Show `notes`, and any that are added meanwhile."""
        scheduler = self._scheduler
        advice = " --no-wait would start jobs beside it." if self._options.wait else ""
        try:
            self._announce()
            has_devices = False
            self._offer(list(self._folder.jobs.values()))
            while True:
                with scheduler.lock:
                    is_done, holders = not scheduler.sent, scheduler.waiting_for()
                if not self._take_appended_lines(is_done) and is_done:
                    break
                has_devices = self._note_devices(has_devices)
                self._progress.set_occupied(holders, advice)
                self._show(notes)
                self._progress.refresh()
                self._do_actions(0 if is_done else REFRESH)
            self._do_actions(0)
            self._show(notes)
        except BaseException:
            self._kill()
            raise
        finally:
            self._pools.close()
            scheduler.save_later()
            self._folder.store.close()
            self._progress.close()

    def conclude(self) -> int:
        """Print the report and what is left to do, and return the exit status."""
        jobs, path = list(self._folder.jobs.values()), self._folder.store.path
        for job in jobs:
            if job.outcome in UNFINISHED:
                job.outcome = "not_started"
        report = json_report if self._options.json else text_report
        self._print(sys.stdout, "\n".join(report(jobs, self._folder.path)))
        error, unsaved = self._output.errors.get(sys.stdout), self._scheduler.unsaved
        problems = [printable(self._ignored)] if self._ignored else []
        if error is not None and error.errno not in _READER_HAS_GONE:
            problems.append(f"cannot write the report: {error.strerror}. {path} has the outcomes.")
        if unsaved:
            problems.append(f"{path} lacks the last outcomes, so those jobs will run again.")
        if unsaved or self._ignored or not all(job.outcome in SUCCESSES for job in jobs):
            problems.append("add --resume to run only what has not succeeded.")
        for problem in problems:
            self._print(sys.stderr, f"gpuactors: {problem}")
        return (128 + self._signal if self._signal else 1) if problems else 0

    def catch_signals(self, stack: contextlib.ExitStack) -> None:
        _handle(stack, (signal.SIGINT, signal.SIGTERM), self._on_stop_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            _handle(stack, (signal.SIGHUP,), self._on_stop_signal)
        _handle(stack, _PASSED_ON, self._pass_on)

    def _print(self, stream: TextIO | None, text: str) -> None:
        self._output.write(stream, f"{text}\n")
        if not self._output.finish(lambda: self._signal is not None):
            # The jobs have gone and the store is closed. Python's exit would wait for the reader.
            os._exit(128 + (self._signal or 0))

    def _note_devices(self, had_any: bool) -> bool:
        has_any = bool(self._pools.main and self._pools.main.devices)
        if had_any and not has_any:
            self._progress.note("no worker is left. The jobs wait for one to join.")
        return has_any

    def _announce(self) -> None:
        assert self._pools.main is not None
        jobs, path = self._folder.jobs.values(), self._folder.path
        skipped = sum(job.outcome == "skipped" for job in jobs)
        names = ", ".join(self._pools.main.devices) or "the workers that join"
        words = f"{len(jobs) - skipped:,} to run on {names}, with logs in {path}."
        if self._options.resume:
            words += f" {skipped:,} succeeded in earlier runs there."
        self._progress.note(words)
        if (reason := self._folder.store.lock_error) is not None:
            self._progress.note(
                f"{path} cannot be locked ({reason}), so nothing keeps a second run with "
                "--resume from starting the same jobs."
            )

    def _show(self, notes: list[str]) -> None:
        while notes:
            self._progress.note(notes.pop(0))

    def _offer(self, jobs: list[QueuedJob]) -> None:
        self._progress.expect(jobs)
        self._journal.expect(jobs)
        with self._scheduler.lock:
            self._scheduler.offer(jobs)

    def _take_appended_lines(self, is_last_look: bool) -> bool:
        """Whether there were any. An unfinished one waits until nothing else is left."""
        version = _version_of(self._options.file)
        if version in (None, self._version) or self._scheduler.is_stopping:
            return False
        earlier, self._ignored = self._ignored, None
        jobs, notes = list[QueuedJob](), list[str]()
        try:
            data = read_file(self._options.file)
            self._version = version
            file = copy.copy(self._file)  # So that refused lines are read again once mended.
            if lines := file.read(data, is_complete=is_last_look):
                with self._scheduler.lock:
                    jobs, notes = self._folder.add(lines)
                notes.append(f"{len(jobs):,} added to {file.name}.")
            self._file, self._version = file, None if file.has_more else version
        except Rewritten as error:
            notes = [f"{error} This run keeps to the lines that it has."]
        except (BadInput, Failure) as error:
            self._ignored = f"{error} What is new in it has not been taken."
            notes = [self._ignored] * (self._ignored != earlier)
        self._show(notes)
        self._offer(jobs)
        return bool(jobs)

    def _do_actions(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._actions.get(timeout=timeout)()
            while True:
                self._actions.get_nowait()()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        for control in self._pools.opened:
            control.pass_signal(number)

    def _kill(self) -> None:
        self._scheduler.stop_intake()
        for control in self._pools.opened:
            control.kill()

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal, self._signalled_at = number, time.monotonic()
            self._scheduler.stop_intake()
            for control in self._pools.opened:  # Programs save on SIGTERM, and rarely on SIGHUP.
                control.stop_jobs(signal.SIGTERM if number == signal.SIGHUP else number)
            self._post(
                self._progress.note,
                f"stopping: the running jobs have {self._options.grace:g} s (--grace) to save. "
                "A second Ctrl-C or SIGTERM kills them.",
            )
        # A hang-up often comes twice.
        elif number != signal.SIGHUP and time.monotonic() > self._signalled_at + _SAME_SIGNAL:
            self._kill()

    # On any thread.

    def _post(self, action: Callable[..., object], *args: object) -> None:
        self._actions.put(functools.partial(action, *args))

    def _on_problem(self, reason: str) -> None:
        if reason == self._scheduler.trouble:
            self._scheduler.stop_intake()
        which = "no more jobs" if self._scheduler.is_stopping else "some jobs never"
        self._post(self._progress.note, f"{which} will start: {reason}")

    def _on_event(self, job: QueuedJob, event: JobStarted | JobEnded) -> None:
        self._journal.record(job, event)
        if isinstance(event, JobStarted):
            self._post(self._progress.started, job, event)
            return
        # One that waits for a retry has this outcome, unless the retry comes.
        self._folder.jobs[job.number] = attrs.evolve(job, outcome=event.outcome)
        self._post(self._progress.ended, job, event)


def _handle(stack: contextlib.ExitStack, numbers: Sequence[int], handler: Any) -> None:
    for number in numbers:
        stack.callback(signal.signal, number, signal.signal(number, handler))


def _default_folder(file: str) -> str:
    return f"{Path(file).stem if _version_of(file) else 'jobs'}.logs"


def _version_of(file: str) -> tuple[int, int] | None:
    """What changes when the job file does. None unless it is a file that can be read again."""
    with contextlib.suppress(OSError):
        if file != STANDARD_INPUT and stat.S_ISREG((status := os.stat(file)).st_mode):
            return status.st_size, status.st_mtime_ns
    return None
