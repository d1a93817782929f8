"""What `gpuactors run` prints at its end: a table, or JSON."""

from __future__ import annotations

import collections
import json
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from ._jobs import FAILURES, Job, Outcome, last_lines
from ._text import printable, table
from ._units import format_duration

_MOST_ROWS = 100  # A longer run lists only the jobs that need a look.


def describe_outcome(job: Job) -> str:
    words = job.outcome.replace("_", " ")
    if job.outcome != "failed" or job.status is None:
        return words
    if job.status > 0:
        return f"{words} (status {job.status})"
    try:
        return f"{words} ({signal.Signals(-job.status).name})"
    except ValueError:
        return f"{words} (signal {-job.status})"


def describe_counts(counts: Mapping[Outcome, int]) -> list[str]:
    present = [outcome for outcome in get_args(Outcome) if counts.get(outcome)]
    return [f"{counts[outcome]:,} {outcome.replace('_', ' ')}" for outcome in present]


def text_report(jobs: Sequence[Job], folder: Path) -> Iterator[str]:
    """The lines. The table comes last, so that it is what stays on the screen."""
    for job in jobs:
        if job.outcome in FAILURES:
            yield from map(printable, _failure(job, folder))
            yield ""
    listed = jobs
    if len(jobs) > _MOST_ROWS:
        listed = [job for job in jobs if job.outcome in (*FAILURES, "interrupted")]
    if listed:
        heading = "JOB", "OUTCOME", "DEVICE", "TIME", "ATTEMPTS", "COMMAND"
        yield from table([heading, *map(_row, listed)])
        yield ""
    counts = describe_counts(collections.Counter(job.outcome for job in jobs))
    yield f"{', '.join(counts)}. The logs are in {printable(str(folder))}."


def json_report(jobs: Sequence[Job], folder: Path) -> Iterator[str]:
    """The lines of one array, with a job on each."""
    yield "["
    for job in jobs:
        has_log = job.attempts or job.outcome == "skipped"
        fields = {
            "job": job.number,
            "line": job.command.line,
            "command": job.command.text,
            "outcome": job.outcome,
            "status": job.status,
            "error": job.error,
            "devices": job.devices,
            "seconds": job.seconds,
            "attempts": job.attempts,
            "log": str(folder / job.log_name) if has_log else None,
            "last_lines": last_lines(job, folder) if job.outcome in FAILURES else [],
        }
        yield f"  {json.dumps(fields)}{'' if job is jobs[-1] else ','}"
    yield "]"


def _row(job: Job) -> tuple[str, ...]:
    time = "" if job.seconds is None else format_duration(job.seconds)
    attempts, command = str(job.attempts or ""), printable(job.command.text)
    return str(job.number), describe_outcome(job), ",".join(job.devices), time, attempts, command


def _failure(job: Job, folder: Path) -> Iterator[str]:
    yield f"Job {job.number}, line {job.command.line}, {describe_outcome(job)}: {job.command.text}"
    if job.error is not None:
        yield f"  {job.error}"
    if lines := last_lines(job, folder):
        yield f"  {folder / job.log_name} ends:"
        yield from (f"  | {line}" for line in lines)
    elif job.error is None:
        yield "  It printed nothing."
