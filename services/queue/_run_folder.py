"""The folder of a file's runs: which job each line is there, and which have succeeded before."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import secrets
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from ._input import STANDARD_INPUT, BadInput, Failure
from ._intake import Intake
from ._job import UNFINISHED, QueuedJob
from ._job_file import JobLine, without_comment
from ._journal import read_journal
from ._pools import Pools
from ._store import Store
from ._surroundings import Surroundings


class RunFolder:
    """It is locked against other runs until its `store` is closed.

    Attributes:
        jobs: This run's, by number and in the file's order.
    """

    store: Store

    def __init__(self, path: Path, source: str, needs: Mapping[str, Any], pools: Pools) -> None:
        self.path = path
        self.jobs: dict[int, QueuedJob] = {}
        self._new_intake = functools.partial(Intake, source, needs, pools, _no_such_name)
        self._intake, self._source = self._new_intake(), source
        self._earlier: dict[int, QueuedJob] = {}  # Started by earlier runs, and not yet matched.
        self._salt = secrets.token_hex(8)

    def open(self, lines: Sequence[JobLine], *, resume: bool, is_public: bool) -> list[str]:
        """`add` the first lines. Unless `is_public`, only this user can read the store and logs."""
        if not self.path.exists():  # So that a refusal leaves no folder.
            self._take(self._new_intake(), lines, range(1, len(lines) + 1))
        try:
            self.path.mkdir(0o777 if is_public else 0o700, parents=True, exist_ok=True)
            self.store = Store(self.path, 0o666 if is_public else 0o600)
            try:
                self._take_in_earlier_runs(resume)
            except BaseException:
                self.store.close()
                raise
        except (OSError, BadInput, Failure) as error:
            words = error
            if isinstance(error, OSError):
                words = BadInput(f"cannot use {error.filename or self.path}: {error.strerror}.")
            raise BadInput(f"{words} Or choose another folder with --logs.") from error
        try:
            return self.add(lines)[1]
        except BaseException:
            self.store.close()
            raise

    def add(self, lines: Sequence[JobLine]) -> tuple[list[QueuedJob], list[str]]:
        """Store a job for each line. Returns them, and notes on successes that are in doubt."""
        jobs, dependencies = self._take(self._intake, lines, self._numbers(lines))
        now = Surroundings.current(
            (without_comment(job.command) for job in jobs), self.path, self._salt
        )
        doubts, runs = collections.Counter[str](), dict[int, Surroundings]()
        with self.store.transaction(sync=False):
            key = self.store.add_surroundings(attrs.asdict(now))
            for turn, job in enumerate(jobs, len(self.jobs) + 1):
                job.turn, job.surroundings = turn, key
                if (earlier := self._earlier.pop(job.number, None)) is None:
                    continue
                job.since = earlier.since
                if earlier.outcome != "succeeded":
                    continue
                if (then := runs.get(earlier.surroundings)) is None:
                    stored = self.store.surroundings(earlier.surroundings)
                    then = runs[earlier.surroundings] = Surroundings(**stored)
                if (change := now.change_since(then, without_comment(job.command))) is not None:
                    doubts[f"will run again, because of a change in {change}."] += 1
                    continue
                job.outcome = "skipped"
                if then.variables is None and "$" in job.command:
                    doubts[
                        "will be skipped, though the journal does not say what variables were."
                    ] += 1
            for job in self._outdated(jobs, dependencies):
                job.outcome = "waiting"
                doubts["will run again, because a job that they come after does."] += 1
            self.store.save(job for job in jobs if job.outcome == "waiting")
            self.store.add_dependencies(dependencies)
        self.jobs.update((job.number, job) for job in jobs)
        return jobs, [f"{count:,} that succeeded earlier {text}" for text, count in doubts.items()]

    def _outdated(
        self, jobs: list[QueuedJob], dependencies: list[tuple[int, int, bool]]
    ) -> Iterator[QueuedJob]:
        """Those that were to be skipped, but depend on a job that runs, however indirectly."""
        skipped = {job.number: job for job in jobs if job.outcome == "skipped"}
        dependents = collections.defaultdict[int, list[int]](list)
        for number, earlier, must_succeed in dependencies:
            if must_succeed:
                dependents[earlier].append(number)
        runs = [job for job in (*self.jobs.values(), *jobs) if job.outcome != "skipped"]
        while runs:
            for number in dependents.pop(runs.pop().number, ()):
                if (job := skipped.pop(number, None)) is not None:
                    runs.append(job)
                    yield job

    def _take(
        self, intake: Intake, lines: Sequence[JobLine], numbers: Sequence[int]
    ) -> tuple[list[QueuedJob], list[tuple[int, int, bool]]]:
        if line := next((line for line in lines if "preempt" in line.needs), None):
            raise BadInput(f"line {line.position} of {self._source}: only the queue can preempt.")
        return intake.take(lines, numbers)

    def _take_in_earlier_runs(self, resume: bool) -> None:
        store = self.store
        earlier = [job for job in store.following() if job.since is not None]
        journal = [] if earlier else read_journal(self.path)
        if (earlier or journal) and not resume:
            raise BadInput(
                f"{self.path} holds an earlier run. Add --resume to skip what succeeded in it. To "
                "run everything again, remove that folder."
            )
        with store.transaction(sync=False):
            for _, group in itertools.groupby(journal, lambda pair: id(pair[1])):
                jobs, runs = zip(*group, strict=True)
                key = store.add_surroundings(attrs.asdict(runs[0]))
                earlier += (attrs.evolve(job, surroundings=key) for job in jobs)
                self._salt = runs[0].salt or self._salt
            for job in earlier:
                if job.outcome in UNFINISHED:
                    job.outcome = "interrupted"
            self._salt = store.setting("salt", self._salt)
            store.set("salt", self._salt)
            store.clear()
            store.save(earlier)
        self._earlier = {job.number: job for job in sorted(earlier, key=lambda job: job.number)}

    def _numbers(self, lines: Sequence[JobLine]) -> list[int]:
        """Equal lines match in order, then those that differ in a comment. Others get free ones."""
        numbers: list[int | None] = [None] * len(lines)
        for key in (str, without_comment) if self._earlier else ():
            known = collections.defaultdict[str, list[int]](list)
            matched = set(numbers)
            for job in reversed(self._earlier.values()):
                if job.number not in matched:
                    known[key(job.command)].append(job.number)
            for index, line in enumerate(lines):
                if numbers[index] is None and (candidates := known.get(key(line.text))):
                    numbers[index] = candidates.pop()
        free = (n for n in itertools.count(1) if n not in self._earlier and n not in self.jobs)
        return [number or next(free) for number in numbers]


def is_public(path: str) -> bool:
    """Whether every user of the machine can read the job file."""
    if path == STANDARD_INPUT or not os.path.isfile(path):
        return False
    if not (file := Path(path).resolve()).exists():  # A shell's here-document, by /dev/stdin.
        return False
    can_reach = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
    return can_reach and bool(file.stat().st_mode & stat.S_IROTH)


def _no_such_name(name: str) -> int:
    raise BadInput(f"no line has `#ga name={name}`.")
