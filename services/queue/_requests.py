"""What the command may ask of the queue. Each public method is a verb, and runs with the lock.

A request is made again if its process is killed before the answer, so each must bear that.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ...actors import Error
from ..gpu._devices import device_info, job_devices
from ..pool._executors._base import find_devices
from . import _status
from ._input import BadInput, Failure
from ._intake import Intake
from ._job import UNFINISHED, QueuedJob
from ._job_file import JobFile, JobLine, program_line
from ._needs import checked_needs
from ._pools import NoGpu
from ._queue import MOMENT, Queue
from ._scheduler import Shape

_LONGEST_WAIT = 10.0  # After that the command asks again, which shows that it is still there.
_PAGE = 500
_ONLY_PAUSED = None, None, ["paused"]


class Requests:
    """`needs_restart` is set by a change to the pool's settings, which the next process opens."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._store = queue, queue.store
        self.needs_restart = False

    def add(
        self,
        token: str,
        surroundings: dict[str, Any],
        needs: list[list[str]],
        source: str | None,
        lines: list[JobLine],
    ) -> list[int]:
        """The first and the last number of the new jobs. `lines` are from `read_commands`."""
        queue, store = self._queue, self._store
        if (numbers := store.setting(f"request {token}")) is not None:
            return list(numbers)
        try:
            defaults = checked_needs(needs, "--")
        except ValueError as error:
            raise BadInput(error) from None
        intake = Intake(source, defaults, queue.pools, lambda name: self._find(name).number)
        jobs, dependencies = intake.take(lines, itertools.count(store.last_number() + 1))
        if queue.no_devices is not None and not queue.scheduler and any(job.gpus for job in jobs):
            advice = " To use the CPU: gpuactors queue --device host:0,host:1"
            raise BadInput(f"{queue.no_devices}{advice * isinstance(queue.no_devices, NoGpu)}")
        self._check_names(jobs, "Use another name.")
        with store.transaction(sync=True):
            key = store.add_surroundings(surroundings)
            for job in jobs:
                job.surroundings = key
            store.save(jobs)
            store.add_dependencies(dependencies)
            store.set(f"request {token}", numbers := [jobs[0].number, jobs[-1].number])
        if any(job.preempt for job in jobs):
            for sent in queue.sent.values():
                sent.job.refusal = None  # What kept it from being suspended may have passed.
        queue.offer(jobs)
        queue.attend()
        return numbers

    def cancel(self, names: Sequence[str]) -> list[str]:
        """Returns notes."""
        jobs = self._find_all(names)
        ended = [job for job in jobs if job.outcome not in (*UNFINISHED, "cancelled")]
        self._queue.cancel(jobs)
        running = [job for job in jobs if job.outcome in ("running", "suspended")]
        self._await(running, lambda job: job.outcome not in UNFINISHED, MOMENT)
        stopping = [job for job in map(self._fresh, running) if job.outcome in UNFINISHED]
        return [f"{job} had already ended: {job.outcome.replace('_', ' ')}." for job in ended] + [
            f"{job} has up to {job.grace:g} s to stop." for job in stopping
        ]

    def retry(self, token: str, names: Sequence[str]) -> None:
        if self._store.setting(f"request {token}"):
            return
        for job in (jobs := self._find_all(names)):
            if job.outcome in (*UNFINISHED, "succeeded"):
                state = "has" if job.outcome == "succeeded" else "is"
                raise BadInput(f"{job} {state} {job.outcome}, so there is nothing to retry.")
        self._check_names(jobs, "Retry the other once it has.")
        self._queue.save()
        reset: dict[str, Any] = dict.fromkeys(("status", "error", "ended", "wish", "refusal"))
        jobs = [attrs.evolve(job, outcome="waiting", tries=0, **reset) for job in jobs]
        with self._store.transaction(sync=True):
            self._store.save(jobs)
            self._store.set(f"request {token}", True)
        self._queue.offer(jobs)

    def suspend(self, name: str) -> None:
        self._queue.suspend(job := self._find(name), resumes=False)
        self._await([job], lambda job: job.wish != "suspend", None)
        job = self._fresh(job)
        if job.outcome != "suspended" and (job.refusal or job.outcome != "running"):
            raise Failure(
                f"{job} cannot be suspended: {job.refusal or job.error or 'it has ended'}"
            )

    def resume(self, name: str) -> list[str]:
        self._queue.resume(job := self._find(name))
        self._await([job], lambda job: job.outcome != "suspended", MOMENT)
        if (job := self._fresh(job)).outcome != "suspended":
            return []
        return [f"{job} will go on in its turn: {_status.Reasons(self._queue).of(job)}."]

    def numbers(self, names: Sequence[str]) -> list[str]:
        return [str(job.number) for job in self._find_all(names)]

    def wait(self, names: Sequence[str], seconds: float = _LONGEST_WAIT) -> list[Any] | None:
        """The jobs that did not succeed, or never can as things are. None if it is too soon."""
        jobs = self._find_all(names)
        if not self._await(jobs, self._is_settled, seconds):
            return None
        unsuccessful = [job for job in map(self._fresh, jobs) if job.outcome != "succeeded"]
        reports = _status.reports(self._queue, unsuccessful)
        for report in reports:
            if (cause := self._store.lost_cause(report["job"])) is not None:
                report["why"] = _status.advice_to_retry(cause)
        return reports

    def last_wait(self) -> float:
        return float(self._store.setting("waited", 0.0))

    def wait_for_all(self, since: float) -> list[Any] | None:
        """The time, and then as `wait`, for every job that had not ended by `since`."""
        queue, store = self._queue, self._store

        def is_done() -> bool:
            if queue.is_cut_off and any(store.with_outcome("waiting", 1)):
                return False
            if queue.sent or queue.trouble:
                return False
            return all(map(self._is_settled, store.with_outcome("suspended")))

        if not queue.changed.wait_for(is_done, _LONGEST_WAIT):
            return None
        jobs = [*store.unsuccessful_since(since), *store.with_outcome("waiting")]
        jobs += store.with_outcome("suspended")
        return [time.time(), _status.reports(queue, jobs)]

    def waited(self, until: float) -> None:
        """Apart from `wait_for_all`, whose command may have been interrupted and heard nothing."""
        with contextlib.suppress(Failure), self._store.transaction(sync=False):
            self._store.set("waited", until)

    def log(self, name: str) -> tuple[int, str]:
        job = self._find(name)
        return job.number, str(self._queue.logs / job.log_name)

    def status(self, most: int) -> dict[str, Any]:
        return _status.overview(self._queue, most)

    def jobs(self, after: int) -> list[dict[str, Any]]:
        """The next few, so that a long history holds nothing up."""
        return _status.reports(self._queue, self._store.following(after, _PAGE))

    def configure(self, devices: list[str] | None, scheduler: str | None, **changes: Any) -> None:
        """None leaves a setting as it is. An empty `scheduler` is none."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if self._queue.has_jobs_on_cluster and (devices, scheduler, [*changes]) != _ONLY_PAUSED:
            raise BadInput(
                "changing that would stop the jobs that run on the cluster. Use --pause, and try "
                "again once they have ended."
            )
        address = self._queue.scheduler
        if scheduler is not None:
            if not scheduler and any("/" in one for one in self._store.setting("devices") or ()):
                changes["devices"] = None  # They were other machines'.
            address = changes["scheduler"] = scheduler or None
        if address and devices is not None:
            changes["devices"] = None if devices == ["all"] else devices
        elif devices is not None:
            try:
                found = [str(device_info(one).id) for one in find_devices(devices, job_devices)]
            except (Error, ValueError) as error:
                raise BadInput(error) from None
            changes["devices"] = None if devices == ["all"] else found
        with self._store.transaction(sync=True):
            for name, value in changes.items():
                self._store.set(name, value)
        self.needs_restart = changes.keys() != {"paused"}
        if not self.needs_restart:
            self._queue.pause(changes["paused"])

    def _find(self, name: str) -> QueuedJob:
        is_number = name.isascii() and name.isdigit() and len(name) < 19
        if is_number:
            job = self._store.numbered(int(name))
        else:
            job = self._store.named(name) if name.isprintable() else None
        if job is None:
            raise BadInput(f"there is no job {name}. `gpuactors status` lists them.")
        return self._queue.current(job)

    def _find_all(self, names: Sequence[str]) -> list[QueuedJob]:
        return list({job.number: job for job in map(self._find, names)}.values())

    def _check_names(self, jobs: Sequence[QueuedJob], advice: str) -> None:
        """No two unfinished jobs may have the same."""
        taken: dict[str, QueuedJob] = {}
        for job in jobs:
            if not (name := job.name):
                continue
            stored = map(self._queue.current, self._store.unfinished_named(name))
            other = next((one for one in stored if one.outcome in UNFINISHED), taken.get(name))
            if other is not None:
                raise BadInput(f"{other} is named {name}, and has not ended. {advice}")
            taken[name] = job

    def _fresh(self, job: QueuedJob) -> QueuedJob:
        return self._find(str(job.number))

    def _is_settled(self, job: QueuedJob) -> bool:
        if job.outcome == "suspended" and job.resumes and not job.wish:
            return bool(self._queue.missing_devices(job))
        if job.outcome != "waiting" or job.number in self._queue.sent:
            return job.outcome not in UNFINISHED
        is_refused = Shape.of(job) in self._queue.refusals and not self._queue.is_cut_off
        return is_refused or self._store.lost_cause(job.number) is not None

    def _await(
        self, jobs: Sequence[QueuedJob], is_done: Callable[[QueuedJob], bool], seconds: float | None
    ) -> bool:
        queue, left = self._queue, list(reversed(jobs))

        def are_done() -> bool:
            while left and is_done(self._fresh(left[-1])):
                left.pop()
            queue.watched.update(job.number for job in left[-1:])
            return not left

        return queue.changed.wait_for(are_done, seconds)


def read_commands(
    surroundings: dict[str, Any],
    source: str | None,
    needs: list[list[str]],
    argv: list[str],
    shell: str | None,
    data: str,
    *,
    is_here: bool,
) -> list[JobLine]:
    """What `add` was given. This may take long, and needs no lock.

    Unless the job `is_here`, only its worker can tell whether its program exists.
    """
    if argv:
        line, may_be_made = program_line(argv), any(key == "after" for key, _ in needs)
        path = surroundings["environment"].get("PATH", os.defpath).split(os.pathsep)
        path = os.pathsep.join(os.path.join(surroundings["cwd"], folder) for folder in path)
        is_on_path = is_here and "/" not in argv[0] and not may_be_made
        if is_on_path and not shutil.which(argv[0], path=path):
            advice = "Give its path, or for a line of bash use --shell."
            raise BadInput(f"there is no program {argv[0]!r} on your PATH. {advice}")
        return [line]
    file = JobFile(
        source or "--shell", surroundings["cwd"], surroundings["environment"].get("PATH")
    )
    return file.read(data.encode("latin-1")) if shell is None else [file.read_one(shell)]
