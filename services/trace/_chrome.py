"""Writing spans in Chrome's trace format, which Perfetto reads."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any, TextIO

import attrs

from ...actors import DeviceId
from ._spans import Span, StreamId, Thread

Event = dict[str, Any]
Row = dict[str, int]

# By their numbers in services/gpu/native/streams.h. Those before them are for launches.
_STREAM_NAMES = {8: "GpuService stream", 9: "uploads", 11: "downloads"} | {
    first + index: f"{name} {index}"
    for name, first, count in [
        ("priority stream", 14, 2),
        ("copies out", 16, 2),
        ("copies in", 18, 4),
        ("other library's stream", 22, 4),
        ("own GpuService stream", 26, 30),
        ("reserved GpuService stream", 56, 8),
    ]
    for index in range(count)
}


@attrs.frozen(kw_only=True)
class Timeline:
    began: int
    spans: list[Span]
    threads: dict[int, Thread]
    dropped: int
    unfinished: list[str]


def write(file: TextIO, timeline: Timeline) -> None:
    """One event at a time, so that writing takes no more memory than recording did."""
    about = {"dropped": timeline.dropped, "unfinished": timeline.unfinished}
    file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},"traceEvents":[')
    encode = json.JSONEncoder(separators=(",", ":")).encode
    for index, event in enumerate(_events(timeline)):
        file.write(f"{',' if index else ''}\n{encode(event)}")
    file.write("\n]}\n")


def _events(timeline: Timeline) -> Iterator[Event]:
    began = timeline.began
    rows: dict[int | StreamId, Row] = {}
    yield from _lay_out(timeline, rows)
    last = began
    for number, span in enumerate(_one_at_a_time(timeline.spans), 1):
        start, last = max(span.start, began), max(last, span.end)
        details = {"service": span.service, "outcome": span.outcome}
        args: Event = {key: value for key, value in details.items() if value}
        kind = "command" if isinstance(span.place, StreamId) else "call"
        work = _slice(span.name, kind, rows[span.place], start - began, span.end - start)
        if span.sent >= began:
            send = _slice(f"send {span.name}", "send", rows[span.sender], span.sent - began, 0)
            yield send | {"bind_id": hex(number), "flow_out": True}
            work |= {"bind_id": hex(number), "flow_in": True}
            args["waited_us"] = (start - span.sent) / 1000
        yield work | {"args": args}
    if timeline.dropped:
        name = f"max_events reached: {timeline.dropped} dropped"
        yield {"ph": "i", "s": "g", "name": name, "ts": (last - began) / 1000}


def _slice(name: str, kind: str, row: Row, start: int, length: int) -> Event:
    return {"ph": "X", "name": name, "cat": kind, **row, "ts": start / 1000, "dur": length / 1000}


def _lay_out(timeline: Timeline, rows: dict[int | StreamId, Row]) -> Iterator[Event]:
    """Fill `rows` and name them: the callers as one process, then each device as another."""
    places = {span.place for span in timeline.spans}
    places |= {span.sender for span in timeline.spans if span.sent >= timeline.began}
    groups: dict[DeviceId | None, list[tuple[bool, int, str]]] = {}
    for place in places:
        if isinstance(place, StreamId):
            name = _STREAM_NAMES.get(place.number, f"stream {place.number}")
            groups.setdefault(place.device, []).append((True, place.number, name))
        else:
            name, device = timeline.threads.get(place) or Thread(f"thread {place}")
            if device is not None:
                name = f"{name.removeprefix(f'gpuactors {device} ')} runner"
            groups.setdefault(device, []).append((False, place, name))
    # Viewers sort by these, and take a thread that has its process's number for the main one.
    numbers = itertools.count(1)
    for device in sorted(groups, key=lambda device: (device is not None, device)):
        pid = next(numbers)
        title = "callers" if device is None else str(device)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
        for is_stream, number, name in sorted(groups[device]):
            row = {"pid": pid, "tid": next(numbers)}
            rows[StreamId(device, number) if is_stream and device else number] = row
            yield {"ph": "M", "name": "thread_name", **row, "args": {"name": name}}


def _one_at_a_time(spans: list[Span]) -> Iterator[Span]:
    """A device times a command well but places it only roughly, and viewers hide what overlaps.

    So a command that seems to begin before the last on its stream had ended is moved, whole.
    """
    free_at: dict[StreamId, int] = {}
    for span in sorted(spans, key=lambda span: span.start):
        if isinstance(stream := span.place, StreamId):
            if (early := free_at.get(stream, 0) - span.start) > 0:
                span = span._replace(start=span.start + early, end=span.end + early)
            free_at[stream] = span.end + 1
        yield span
