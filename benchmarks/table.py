"""The targets, the verdicts that a run's rows earn, and the printed table."""

import operator
from typing import NamedTuple

OURS = "gpuactors"
UNBATCHED, C_CHAINED, CUPY_SET = "batching=False", "C chained", "CuPy set"
PYTHON_PEERS = "cuda.bindings", "cuda.core", "CuPy", "PyTorch", "Triton", "executor"

CALLER = "Caller's time per launch"
ONE_KERNEL = "Sustained launches, one kernel"
THREE_KERNELS = "Sustained, three kernels in turn"
THREADS = "Sustained, from 8 threads"
BUSY = "1,000 launches beside a busy thread"
WAIT = "Launch and wait"
TRIO = "Launch and await, trio"
ASYNCIO = "Launch and await, asyncio"
LONG_KERNELS = "Kernels of 100 µs"
BLOCKING = "submit_blocking, empty function"
BUSY_CORES = "submit_blocking on two busy cores"
UPLOAD = "256 MiB pageable upload"
DOWNLOAD = "256 MiB pageable download"
PINNED_UPLOAD = "256 MiB pinned upload"
PINNED_DOWNLOAD = "256 MiB pinned download"
GRAPH = "Graph searches, best thread count"
IDLE = "CPU of eight idle devices"
LONG_WAIT = "CPU while waiting on a 2 s kernel"
IMPORT = "import gpuactors"
AFTER_IDLING = "Launch and wait after an idle second"

MOST_CHARACTERS = 8900
COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Target(NamedTuple):
    """A bound on our speed over the best peer's or, after `<`, on our cost over theirs.

    With no peers it bounds our own figure.
    """

    row: str
    peers: tuple[str, ...]
    comparison: str
    bound: float
    unit: str = ""


TARGETS = [
    Target(CALLER, PYTHON_PEERS, ">=", 6),
    Target(ONE_KERNEL, ("C",), ">=", 2.5),
    Target(THREE_KERNELS, ("C",), ">=", 1.5),
    Target(THREADS, PYTHON_PEERS, ">=", 4),
    Target(BUSY, PYTHON_PEERS, ">=", 200),
    Target(WAIT, ("C",), "<=", 1.3),
    Target(TRIO, ("to_thread",), ">=", 3),
    Target(ASYNCIO, ("run_in_executor",), ">=", 3),
    Target(LONG_KERNELS, ("C",), "<=", 1.02),
    Target(BLOCKING, ("executor",), ">=", 3),
    Target(BUSY_CORES, ("executor",), ">=", 1),
    Target(UPLOAD, ("CuPy", CUPY_SET), ">=", 2),
    Target(DOWNLOAD, ("CuPy", CUPY_SET), ">=", 3),
    Target(PINNED_UPLOAD, ("driver",), ">=", 0.9),
    Target(PINNED_DOWNLOAD, ("driver",), ">=", 0.9),
    Target(GRAPH, ("CuPy",), ">", 1),
    Target(IDLE, (), "<", 1, "%"),
    Target(LONG_WAIT, (), "<", 5, "%"),
    Target(IMPORT, (), "<", 100, "ms"),
]


def by_row(rows):
    """{(row, unit): {contender: value}}, in the order measured."""
    found = {}
    for row in rows:
        found.setdefault((row["row"], row["unit"]), {})[row["contender"]] = row["value"]
    return found


def judge(target, rows):
    """`met` is None if our figure is missing, or every peer's."""
    own = [row for row in rows if row["row"] == target.row]
    values = {row["contender"]: row["value"] for row in own}
    unit, ours = own[0]["unit"] if own else "", values.get(OURS)
    is_rate = unit == "GB/s"
    present = [name for name in target.peers if name in values]
    peer = (max if is_rate else min)(present, key=values.get, default=None)
    ratio = None
    if ours is not None and peer is not None:
        speed = ours / values[peer] if is_rate else values[peer] / ours
        ratio = speed if ">" in target.comparison else 1 / speed
    figure = ratio if target.peers else ours
    return {
        "row": target.row,
        "unit": unit,
        "ours": ours,
        "peer": peer,
        "theirs": values.get(peer),
        "missing": [name for name in target.peers if name not in values],
        "ratio": ratio,
        "target": describe(target),
        "met": None if figure is None else COMPARISONS[target.comparison](figure, target.bound),
    }


def describe(target):
    ratio = "x speed" if ">" in target.comparison else "x time"
    return f"{target.comparison} {target.bound:g}{ratio if target.peers else ' ' + target.unit}"


def verdicts(rows):
    return [judge(target, rows) for target in TARGETS]


def number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def verdict_cells(results):
    """The table of targets, with its heading."""
    yield "Row", OURS, "Best peer", "Ratio", "Target", "Met"
    for v in results["verdicts"]:
        met = {True: "yes", False: "NO", None: "not measured"}[v["met"]]
        yield (
            v["row"],
            "-" if v["ours"] is None else f"{number(v['ours'])} {v['unit']}",
            "-" if v["peer"] is None else f"{number(v['theirs'])} {v['peer']}",
            "-"
            if v["ratio"] is None
            else f"{v['ratio']:.3f}"
            if v["ratio"] < 2
            else number(v["ratio"]),
            v["target"],
            met + " (peers missing)" * (v["met"] is not None and bool(v["missing"])),
        )


def other_rows(results):
    """(row, unit, figures) for every row that holds more than the table of targets shows."""
    shown = {v["row"]: {OURS, v["peer"]} for v in results["verdicts"]}
    for (row, unit), values in by_row(results["rows"]).items():
        if values.keys() - shown.get(row, set()):
            yield row, unit, values


def listed(values):
    if values.keys() == {OURS}:
        return number(values[OURS])
    return "; ".join(f"{name} {number(value)}" for name, value in values.items())


def machine_lines(results):
    machine = results["machine"]
    where = machine["gpu"] or "the host backend, with no GPU: the targets are meant for a GPU"
    yield f"Device: {results['device']}, {where}."
    yield f"Machine: {machine['cpu']}, {machine['cores']} cores, {machine['system']}."
    yield f"Versions: {', '.join(f'{k} {v}' for k, v in machine['versions'].items())}."
    if results["quick"]:
        yield "A quick run: counts, sizes and times are cut 32-fold, so the figures mean little."
    yield from results["notes"]


def printed(results):
    """The whole report, short enough to read at once. Only tracebacks are cut to fit."""
    cells = list(verdict_cells(results))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    lines += ["", *(f"{row} ({unit}): {listed(v)}" for row, unit, v in other_rows(results)), ""]
    lines += machine_lines(results)
    took = results["seconds"]
    lines.append(
        f"Took {sum(took.values()):.0f} s: {', '.join(f'{k} {v:.0f}' for k, v in took.items())}."
    )
    losses = results["losses"]
    titles = [
        f"{'ABSENT' if loss['absent'] else 'FAILED'} {loss['part']}, whose remaining rows are lost:"
        for loss in losses
    ]
    room = MOST_CHARACTERS - len("\n".join(lines + titles))
    for title, loss in zip(titles, losses, strict=True):
        share, detail = max(room // len(losses) - 4, 0), loss["detail"].strip()
        lines += [title, detail if len(detail) <= share else f"...{detail[len(detail) - share :]}"]
    return "\n".join(lines)[:MOST_CHARACTERS]
