"""What `gpuactors run` shows while it runs. Only the main thread uses it."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Sequence
from typing import TextIO

from ._jobs import Job, Outcome
from ._report import describe_counts, describe_outcome
from ._text import printable, table, write
from ._units import format_duration

REFRESH = 0.2  # Seconds between redraws.
_BAR_WIDTH = 20
_ERASE_BELOW = "\r\x1b[J"
# With wrapping off, each line takes one row, however wide its characters are.
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class Progress:
    """A line for each start and end. On a terminal, a live list of jobs replaces the starts."""

    def __init__(self, stream: TextIO | None, jobs: Sequence[Job]) -> None:
        self._stream = stream
        self._is_live = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._total = len(jobs)
        self._counts = collections.Counter[Outcome](
            job.outcome for job in jobs if job.outcome == "skipped"
        )
        self._running: dict[int, tuple[Job, float]] = {}  # By number, with when each started.
        self._occupied: Sequence[str] = ()
        self._noted: set[str] = set()  # Said to be occupied, since a job last started there.
        self._lines: list[str] = []  # Those that `refresh` has yet to write.
        self._began = time.monotonic()
        self._next_draw = 0.0

    def note(self, text: str) -> None:
        self._lines.append(f"gpuactors: {text}")
        self._next_draw = 0.0

    def started(self, job: Job) -> None:
        self._running[job.number] = job, time.monotonic()
        self._noted.difference_update(job.devices)
        if not self._is_live:
            self._log(job, f"started on {','.join(job.devices)}")

    def ended(self, job: Job, *, is_last_attempt: bool) -> None:
        self._running.pop(job.number, None)
        if is_last_attempt:
            self._counts[job.outcome] += 1
        where = f" on {','.join(job.devices)}" if job.devices else ""
        time_taken = "" if job.seconds is None else f" after {format_duration(job.seconds)}"
        self._log(job, describe_outcome(job) + where + time_taken)

    def set_occupied(self, devices: Sequence[str], advice: str = "") -> None:
        """Name the GPUs that jobs are waiting for because other programs use them."""
        if newly := [device for device in devices if device not in self._noted]:
            self._noted.update(newly)
            self.note(f"waiting for {', '.join(newly)}, which another program is using.{advice}")
        self._occupied = devices

    def refresh(self) -> None:
        if not self._is_live:
            self._write("", "")
        elif (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + REFRESH
            rows = self._live_rows(now)
            # The cursor goes back to the list's top, from where the next write erases it.
            listing = "".join(f"\n{row}" for row in rows)
            self._write(_ERASE_BELOW, f"{_WRAP_OFF}{listing}{_WRAP_ON}\r\x1b[{len(rows)}A")

    def close(self) -> None:
        self._write(_ERASE_BELOW if self._is_live else "", "\n" if self._is_live else "")

    def _log(self, job: Job, what: str) -> None:
        again = f" (attempt {job.attempts})" if job.attempts > 1 else ""
        done = f"[{self._counts.total()}/{self._total}]"
        self._lines.append(f"{done} job {job.number}{again} {what}: {job.command.text}")

    def _write(self, before: str, after: str) -> None:
        lines, self._lines = self._lines, []
        if text := before + "".join(f"{printable(line)}\n" for line in lines) + after:
            write(self._stream, text)

    def _live_rows(self, now: float) -> list[str]:
        columns, height = self._size()
        rows = [
            (",".join(job.devices), f"job {job.number}", format_duration(now - since), text)
            for job, since in self._running.values()
            for text in [printable(job.command.text[:columns])]
        ]
        rows += [(device, "", "", "(in use by another program)") for device in self._occupied]
        rows.sort(key=lambda row: (len(row[0]), row[0]))  # So cuda:10 comes after cuda:9.
        lines = table(rows) if rows else []
        if len(lines) > (room := max(height - 3, 1)):
            lines[room - 1 :] = [f"and {len(lines) - room + 1} more"]
        done = self._counts.total()
        bar = ("#" * (_BAR_WIDTH * done // self._total)).ljust(_BAR_WIDTH, "-")
        counts = ", ".join([*describe_counts(self._counts), f"{len(self._running)} running"])
        summary = f"[{bar}] {done}/{self._total} in {format_duration(now - self._began)}: {counts}"
        return [line[: columns - 1] for line in (*lines, summary)]

    def _size(self) -> tuple[int, int]:
        try:
            columns, height = os.get_terminal_size(self._stream.fileno() if self._stream else -1)
        except OSError:  # The terminal has hung up.
            columns = height = 0
        return columns or 80, height or 24
