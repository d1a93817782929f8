"""What `gpuactors run` shows while it runs. Only the main thread uses it."""

from __future__ import annotations

import collections
import os
import time
from collections.abc import Collection, Mapping
from typing import TextIO

from ..pool._events import JobEnded, JobStarted
from ..queue._job import Outcome, QueuedJob
from ._output import OutputWriter
from ._text import describe_counts, describe_outcome, format_duration, printable

REFRESH = 0.2  # Seconds between redraws.
_BAR_WIDTH = 20
_ERASE_BELOW = "\r\x1b[J"
# With wrapping off, each line takes one row, however wide its characters are.
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class Progress:
    """A line for each start and end. On a terminal, a live list of jobs replaces the starts."""

    def __init__(self, output: OutputWriter, stream: TextIO | None) -> None:
        self._output, self._stream = output, stream
        self._is_live = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._total = 0
        self._counts = collections.Counter[Outcome]()
        # By number: each job's devices, its text, and when it started.
        self._running: dict[int, tuple[str, str, float]] = {}
        self._occupied: Mapping[str, str] = {}
        self._noted: set[str] = set()  # Said to be occupied, since a job last started there.
        self._lines: list[str] = []  # Those that `refresh` has yet to write.
        self._began = time.monotonic()
        self._next_draw = 0.0

    def expect(self, jobs: Collection[QueuedJob]) -> None:
        self._total += len(jobs)
        self._counts["skipped"] += sum(job.outcome == "skipped" for job in jobs)

    def note(self, text: str) -> None:
        self._lines.append(f"gpuactors: {text}")
        self._next_draw = 0.0

    def started(self, job: QueuedJob, start: JobStarted) -> None:
        devices = ",".join(job.devices) or "no GPU"
        self._running[job.number] = devices, job.command, time.monotonic()
        self._noted.difference_update(start.devices)
        if not self._is_live:
            self._log(job, start.attempt, f"started on {devices}")

    def ended(self, job: QueuedJob, end: JobEnded) -> None:
        self._running.pop(job.number, None)
        if not end.will_retry:
            self._counts[end.outcome] += 1
        where = f" on {','.join(job.devices) or 'no GPU'} after {format_duration(end.seconds)}"
        self._log(job, end.attempt, describe_outcome(end.outcome, end.status) + where)
        if end.will_retry and end.error:  # The report has only the last attempt's.
            self.note(end.error)

    def set_occupied(self, holders: Mapping[str, str], advice: str = "") -> None:
        """Name the GPUs that jobs are waiting for, each with the other program that holds it."""
        for device, holder in holders.items():
            if device not in self._noted:
                self._noted.add(device)
                self.note(f"waiting for {device}: {holder}.{advice}")
        self._occupied = holders

    def refresh(self) -> None:
        if self._output.is_behind:  # Redrawings would pile up.
            return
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

    def _log(self, job: QueuedJob, attempt: int, what: str) -> None:
        again = f" (attempt {attempt})" if attempt > 1 else ""
        done = f"[{self._counts.total()}/{self._total}]"
        self._lines.append(f"{done} job {job.number}{again} {what}: {job.command}")

    def _write(self, before: str, after: str) -> None:
        lines, self._lines = self._lines, []
        if text := before + "".join(f"{printable(line)}\n" for line in lines) + after:
            self._output.write(self._stream, text)

    def _live_rows(self, now: float) -> list[str]:
        from ._table import table

        columns, height = self._size()
        rows = [
            (devices, f"job {number}", format_duration(now - since), printable(text[:columns]))
            for number, (devices, text, since) in self._running.items()
        ]
        rows += [(gpu, "", "", printable(f"({holder})")) for gpu, holder in self._occupied.items()]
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
