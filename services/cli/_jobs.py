"""The jobs of one `gpuactors run`: their numbers, logs and outcomes."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import attrs

from ._job_file import Command
from ._journal import Journal

Outcome = Literal["succeeded", "skipped", "failed", "timed_out", "interrupted", "not_started"]
SUCCESSES: tuple[Outcome, ...] = "succeeded", "skipped"
FAILURES: tuple[Outcome, ...] = "failed", "timed_out"

_TAIL_LINES, _TAIL_BYTES = 10, 16 << 10
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@attrs.frozen
class Job:
    """A command at one moment. The fields from `outcome` on are those of its latest attempt.

    Attributes:
        number: Its name in the folder, which it keeps in later runs.
        attempts: How often this run has started it.
        status: The exit status, or minus the signal that ended it.
        error: Why it failed, when there is no status.
        log_offset: Where the attempt's output begins in the log.
    """

    command: Command
    number: int
    attempts: int = 0
    outcome: Outcome = "not_started"
    devices: tuple[str, ...] = ()
    status: int | None = None
    error: str | None = None
    seconds: float | None = None
    log_offset: int = 0

    @property
    def log_name(self) -> str:
        return f"{self.number:04}.log"


def number_jobs(commands: Sequence[Command], journal: Journal) -> list[Job]:
    """A job for each command. One that the journal does not know gets the lowest free number."""
    taken = set(journal.numbers.values())
    free = itertools.filterfalse(taken.__contains__, itertools.count(1))
    return [
        Job(
            command,
            journal.numbers.get(command) or next(free),
            outcome="skipped" if command in journal.succeeded else "not_started",
        )
        for command in commands
    ]


def last_lines(job: Job, folder: Path) -> list[str]:
    """The end of its latest attempt's output, as a terminal would have left it."""
    try:
        with open(folder / job.log_name, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, job.log_offset))
            text = log.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return []
    lines = _TERMINAL_CODE.sub("", text).split("\n")
    # A progress bar redraws its line after each carriage return.
    shown = [line.rstrip().rpartition("\r")[2] for line in lines]
    return [line for line in shown if line][-_TAIL_LINES:]
