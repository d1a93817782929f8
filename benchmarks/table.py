"""The targets, the verdicts that a run's rows earn, and the printed table."""

import operator
import statistics
from typing import NamedTuple

OURS = "gpuactors"
UNBATCHED, C_CHAINED, CUPY_SET = "batching=False", "C chained", "CuPy set"
PYTHON_PEERS = "cuda.bindings", "cuda.core", "CuPy", "PyTorch", "Triton", "executor"

CALLER = "Caller's time per launch"
ONE_KERNEL = "Sustained launches, one kernel"
THREE_KERNELS = "Sustained, three kernels in turn"
THREADS = "Sustained, from 8 threads"
BUSY = "1,000 launches beside a busy thread"
TRITON_BUFFERS = "A Triton kernel, on Buffers"
TRITON_TENSORS = "A Triton kernel, on tensors"
WAIT = "Launch and wait"
TRIO = "Launch and await, trio"
ASYNCIO = "Launch and await, asyncio"
LONG_KERNELS = "Kernels of 100 µs"
BLOCKING = "submit_blocking, empty function"
BUSY_CORES = "submit_blocking on two busy cores"
SUPERVISED, PROCESSES = "An empty call in another process", "ProcessPoolExecutor(1)"
UPLOAD = "256 MiB pageable upload"
DOWNLOAD = "256 MiB pageable download"
PINNED_UPLOAD = "256 MiB pinned upload"
PINNED_DOWNLOAD = "256 MiB pinned download"
GRAPH = "Graph searches"
IDLE = "CPU of eight idle devices"
LONG_WAIT = "CPU while waiting on a 2 s kernel"
IMPORT = "import gpuactors"
AFTER_IDLING = "Launch and wait after an idle second"
HAND_OVER = "256 MiB from worker to worker"
LOOP_STALL = "Loop's stall while sending 256 MiB"
LEFT_DESCRIPTORS = "Descriptors left by 10,000 hand-overs"
LEFT_MEMORY = "Memory left by 10,000 hand-overs"
TENSOR = "A CPU tensor of 16 MiB to a worker"
ITEMS = "iterate, per item, from a child"
MEAN = "Geometric mean of the 20 marked steps"
WAIT_IN_TURN = "Launch and wait, beside Python peers"
SOLVE = "Conjugate gradient"
BATCHED = "A model under 64 clients"
CONNECTED = "One MiniLM for four processes of 256 clients"
CONNECTED_REPLAYED = "One MiniLM for four processes of 256 clients, as graphs"
CONNECTED_LIGHT = "One MiniLM for four processes of 16 clients"
CONNECTED_MEMORY = "The memory of one MiniLM for four processes"
HAND_BATCHING = "hand-written batching"
CPU_IN_PROCESS = "CPU for a batched request"
CPU_SUPERVISED = "Client's CPU for a request, supervised"
CPU_CONNECTED = "Client's CPU for a request, connected"
CPU_THREAD_POOL = "CPU for a request, replicas on threads"
CPU_PROCESS_POOL = "Client's CPU for a request, replicas in processes"
BESIDE_SLOW = "A small model beside a slow one"
RARELY_BESIDE_SLOW = "A small model beside a slow one, asked every 10 ms"
BESIDE_BACKLOG = "A launch beside 3,000 queued, worst case"
AT_PRIORITY = "A priority launch on a full card"
URGENT_CALL = "An urgent call's wait behind 2,000"
URGENT_ITEM = "An urgent item's wait behind 2,000"
HEAT = "Heat step in four parts, one thread"
HEAT_ONE_DEVICE = "Heat step in four parts, on one device"
HEAT_THREADS = "Heat step in four parts, four threads"
TRAINING_MEMORY = "Peak memory of a training step with a custom op"
CHECKPOINTED_MEMORY = "The same, with checkpointing"
LENT_TO_CUFFT = "A solver that lends a Buffer to cuFFT"
LENT_TO_CUBLAS = "A solver that lends a Buffer to cuBLAS"
NEW_256_MIB = "A new output of 256 MiB at each step"
NEW_GIB = "A new output of 1 GiB at each step"
FRESH_JOB = "A PyTorch job in a new process"
RESTART = "PyTorch's first answer after a crash"
SHORT_COMMANDS = "200 short commands on 8 devices"
CROWDED_COMMANDS = "The same, beside 2,000 other processes"
COMMAND_TIME = "Time per command, of 10,000"
COMMAND_MEMORY = "Memory per command, of 10,000"
ADD, STATUS = "gpuactors add", "gpuactors status"
LONG_ADD = "add, with 100,000 ended and 10,000 waiting"
LONG_STATUS = "status, likewise"
FIRST_ADD = "add, when it starts the queue's process"
QUEUED_COMMANDS, SPOOLER = "500 short commands, queued for 8 devices", "task-spooler"
QUEUED_SINGLY = "The same, for one device"
NEXT_JOB = "From a job's end to the next one's start"
IDLE_QUEUE = "CPU of an idle queue"
CLUSTER_RATE = "1,000 jobs of 0.2 s on a cluster, of the ideal rate"
CLUSTER_RUN_RATE = "The same, by gpuactors run"
CLUSTER_RUN_START = "That command's own start and end"
CLUSTER_COST = "Time per command on a cluster, of 10,000"
INTERPRETER, PARALLEL, THOUSAND = "new interpreter", "GNU parallel", "of 1,000"

MODELS, CLIENTS = ("MiniLM-L6", "BERT-base", "ResNet-50"), (1, 8, 64)
EAGER, BY_HAND, COMPILED = "batching by hand", "graphs by hand", "torch.compile"
EAGER_PROCESSES, EXECUTORS, ALONE = "eight processes", "two executors", "alone"
TEXT_MODELS, IMAGE_MODEL = "Serving MiniLM-L6 and BERT-base", "Serving ResNet-50"
READY = "MiniLM-L6, time until ready"
TRAININGS = "Eight small trainings"
BESIDE_PRODUCTS = "A small model beside large products"
PRODUCTS = "Those products"
NARROW = "Eight narrow kernels"
NARROW_WAITING = "Eight narrow kernels, and a wait after each eight"
MULTIGRID = "A multigrid V-cycle"
FDTD = "A small FDTD"
STENCIL = "A large stencil"
SPECTRAL = "A solver with cuFFT"
PROGRAM_MEAN = "Geometric mean of the programs"
WHOLE, IN_DETAIL = "Whole programs", "Those programs against other peers"

TRACEBACK_CHARACTERS = 4000  # For all the printed ones together. The JSON has them whole.
RATES = "GB/s", "requests/s", "steps/s"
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


class Step(NamedTuple):
    """An ordinary step: the method that steps_ours.py and steps_peers.py have for it.

    `speed` is its target. A title that ends in " *" counts towards the geometric mean.
    """

    method: str
    row: str
    speed: float
    peer: str = "CuPy"
    kind: str = "channel"


STEPS = [
    Step("fixed", "One kernel, fixed buffers *", 4),
    Step("in_a_job", "The same, inside a pool's job *", 1),
    Step("random_kernels", "12 kernels in random order *", 1),
    Step("int64_for_int", "np.int64 for an int *", 4),
    Step("every_width", "NumPy integers of every width", 4),
    Step("half", "A half", 4),
    Step("vector", "A vector, from a tuple", 4),
    Step("record", "A struct, from a NumPy record *", 4),
    Step("struct_from_tuple", "A struct, from a tuple", 4),
    Step("struct_from_dict", "A struct, from a dict", 4),
    Step("struct_from_ctypes", "A struct, from ctypes", 4),
    Step("null", "None for a pointer *", 4),
    Step("tile", "A tile", 4),
    Step("raw_pointer", "A raw pointer", 4),
    Step("keywords", "Keywords from a dict", 4),
    Step("defaults", "Defaults spelled out", 4),
    Step("numpy_geometry", "Geometry of NumPy integers", 4),
    Step("slices", "A slice made for each launch *", 4),
    Step("rows", "A row made for each launch", 4),
    Step("empty", "A new output from empty *", 3),
    Step("zeros", "A new output from zeros *", 3),
    Step("fill", "Launch, then fill *", 3),
    Step("copy", "Launch, then copy *", 3),
    Step("read_one", "Launch, then read one number *", 2),
    Step("round_trip", "Upload, launch, download *", 2),
    Step("in_a_service", "Launches inside a GpuService call *", 2),
    Step("operation", "Build an operation and spawn it *", 1.2),
    Step("fixed", "The mutex kind *", 1.1, kind="mutex"),
    Step("fixed", "The reentrant kind *", 1.1, kind="reentrant"),
    Step("cupy_arrays", "CuPy arrays as arguments *", 1.1),
    Step("exported", "An exported Buffer", 1),
    Step("once_exported", "A Buffer whose export is gone", 4),
    Step("tensors", "PyTorch tensors as arguments *", 1.4, "PyTorch"),
    Step("torch_call", "A GpuService call of one PyTorch op *", 1.5, "executor"),
]
MEAN_TARGET = Target(MEAN, ("each step's",), ">=", 2.5)
STEP_TARGETS = [Target(step.row, (step.peer,), ">=", step.speed) for step in STEPS]


def served(model, clients):
    return f"{model}, {clients} client{'s' * (clients > 1)}"


# These rows are geometric means, over each model at each number of clients.
SERVED = {TEXT_MODELS: MODELS[:2], IMAGE_MODEL: MODELS[2:]}
PROGRAM_TARGETS = [
    Target(TEXT_MODELS, (EAGER,), ">=", 4),
    Target(IMAGE_MODEL, (EAGER,), ">=", 2),
    Target(TRAININGS, (EAGER_PROCESSES,), ">=", 4),
    Target(BESIDE_PRODUCTS, (EXECUTORS,), ">=", 4),
    Target(NARROW, ("CuPy",), ">=", 4),
    Target(SOLVE, ("CuPy",), ">=", 2),
    Target(MULTIGRID, ("CuPy",), ">=", 2),
    Target(FDTD, ("CuPy",), ">=", 3.4),
    Target(HEAT, ("CuPy",), ">=", 1),
    Target(GRAPH, ("CuPy",), ">=", 1),
    Target(STENCIL, ("CuPy",), ">=", 1),
    Target(SPECTRAL, ("CuPy",), ">=", 1),
]
PROGRAM_MEAN_TARGET = Target(PROGRAM_MEAN, ("each program's",), ">=", 2)
DETAIL_TARGETS = [
    *(Target(row, (BY_HAND,), ">=", 0.95) for row in SERVED),
    *(Target(served(model, n), (BY_HAND,), ">=", 0.95) for model in MODELS for n in CLIENTS),
    Target(served(MODELS[0], 8), (COMPILED,), ">=", 1.2),
    Target(READY, (COMPILED,), ">=", 10),
    Target(PRODUCTS, (ALONE,), ">=", 0.8),
    Target(NARROW_WAITING, ("CuPy",), ">=", 4),
    Target(HEAT_ONE_DEVICE, ("CuPy",), ">=", 1),
    Target(HEAT_THREADS, ("CuPy",), ">=", 1),
]

SHARING_TARGETS = [
    Target(WAIT_IN_TURN, ("cuda.bindings", "cuda.core", "CuPy"), ">=", 1),
    Target(AFTER_IDLING, ("C",), ">=", 0.8),
    Target(CONNECTED, ("four copies",), ">=", 1),
    Target(CONNECTED_REPLAYED, ("four copies",), ">=", 1),
    Target(CONNECTED_MEMORY, ("four copies",), "<=", 1 / 3),
    Target(BATCHED, (HAND_BATCHING,), ">=", 1),
    Target(CPU_IN_PROCESS, (HAND_BATCHING,), "<=", 1),
    Target(CPU_SUPERVISED, (HAND_BATCHING,), "<=", 2),
    Target(CPU_CONNECTED, (HAND_BATCHING,), "<=", 2),
    Target(CPU_THREAD_POOL, (HAND_BATCHING,), "<=", 3),
    Target(CPU_PROCESS_POOL, (HAND_BATCHING,), "<=", 3),
    Target(BESIDE_SLOW, ("two executors",), ">=", 1),
    Target(BESIDE_BACKLOG, ("CuPy",), "<=", 3),
    Target(AT_PRIORITY, ("CuPy",), "<=", 1.2),
    Target(URGENT_CALL, (), "<=", 1, "call"),
    Target(URGENT_ITEM, (), "<=", 1, "batch"),
]

LIBRARY_TARGETS = [
    Target(TRAINING_MEMORY, ("Triton",), "<=", 1.05),
    Target(CHECKPOINTED_MEMORY, ("Triton",), "<=", 1.05),
    Target(LENT_TO_CUFFT, ("CuPy",), ">=", 0.95),
    Target(LENT_TO_CUBLAS, ("CuPy",), ">=", 0.95),
    Target(NEW_256_MIB, ("CuPy",), ">=", 1),
    Target(NEW_GIB, ("CuPy",), ">=", 1),
]

TARGETS = [
    Target(CALLER, PYTHON_PEERS, ">=", 6),
    Target(ONE_KERNEL, ("C",), ">=", 2.5),
    Target(THREE_KERNELS, ("C",), ">=", 1.5),
    Target(TRITON_BUFFERS, ("Triton",), ">=", 8),
    Target(TRITON_TENSORS, ("Triton",), ">=", 2),
    Target(THREADS, PYTHON_PEERS, ">=", 4),
    Target(BUSY, PYTHON_PEERS, ">=", 200),
    Target(WAIT, ("C",), "<=", 1.3),
    Target(TRIO, ("to_thread",), ">=", 3),
    Target(ASYNCIO, ("run_in_executor",), ">=", 3),
    Target(LONG_KERNELS, ("C",), "<=", 1.02),
    Target(BLOCKING, ("executor",), ">=", 3.5),
    Target(BUSY_CORES, ("executor",), ">=", 1),
    Target(SUPERVISED, (PROCESSES,), ">=", 2.5),
    Target(UPLOAD, ("CuPy", CUPY_SET), ">=", 2),
    Target(DOWNLOAD, ("CuPy", CUPY_SET), ">=", 3),
    Target(PINNED_UPLOAD, ("driver",), ">=", 0.9),
    Target(PINNED_DOWNLOAD, ("driver",), ">=", 0.9),
    Target(IDLE, (), "<", 1, "%"),
    Target(LONG_WAIT, (), "<", 5, "%"),
    Target(IMPORT, (), "<", 100, "ms"),
    Target(FRESH_JOB, (INTERPRETER,), ">=", 5),
    Target(RESTART, (INTERPRETER,), ">=", 5),
    Target(SHORT_COMMANDS, (PARALLEL,), ">=", 1),
    Target(CROWDED_COMMANDS, (PARALLEL,), ">=", 1),
    Target(COMMAND_TIME, (THOUSAND,), "<=", 1.2),
    Target(COMMAND_MEMORY, (THOUSAND,), "<=", 1.2),
    *(Target(row, (), "<", 150, "ms") for row in (ADD, STATUS, LONG_ADD, LONG_STATUS)),
    Target(QUEUED_COMMANDS, (SPOOLER,), ">=", 1),
    Target(QUEUED_SINGLY, (SPOOLER,), ">=", 1),
    Target(NEXT_JOB, (), "<", 50, "ms"),
    Target(IDLE_QUEUE, (), "<=", 0, "%"),
    *(Target(row, (), ">=", 90, "%") for row in (CLUSTER_RATE, CLUSTER_RUN_RATE)),
    Target(CLUSTER_COST, (THOUSAND,), "<=", 1.2),
    Target(HAND_OVER, (), "<", 10, "ms"),
    Target(LEFT_DESCRIPTORS, (), "<=", 0, "files"),
    Target(LEFT_MEMORY, (), "<=", 0, "MiB"),
    Target(TENSOR, ("NumPy",), "<=", 1.1),
    Target(ITEMS, ("Queue",), ">=", 1),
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
    is_rate = unit in RATES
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


def served_means(rows):
    """The rows of SERVED, for each contender that has all of their figures."""
    measured = by_row(rows)
    for row, models in SERVED.items():
        parts = [measured.get((served(m, n), "requests/s"), {}) for m in models for n in CLIENTS]
        for name in OURS, EAGER, BY_HAND:
            if all(name in part for part in parts):
                mean = statistics.geometric_mean(part[name] for part in parts)
                yield {"row": row, "contender": name, "value": mean, "unit": "requests/s"}


def verdicts(rows):
    """Each names its section of the report."""
    rows = [*rows, *served_means(rows)]

    def judged(targets):
        return [judge(target, rows) for target in targets]

    programs, steps = judged(PROGRAM_TARGETS), judged(STEP_TARGETS)
    marked = [step for step in steps if step["row"].endswith(" *")]
    sections = {
        WHOLE: [*programs, judge_mean(PROGRAM_MEAN_TARGET, programs)],
        IN_DETAIL: judged(DETAIL_TARGETS),
        "Inside PyTorch and CuPy": judged(LIBRARY_TARGETS),
        "Ordinary steps": [*steps, judge_mean(MEAN_TARGET, marked)],
        "Waiting, and sharing a card": judged(SHARING_TARGETS),
        "Launches, calls, copies and jobs": judged(TARGETS),
    }
    return [v | {"section": title} for title, found in sections.items() for v in found]


def judge_mean(target, parts):
    """There is no mean unless every part was measured."""
    verdict, speeds = judge(target, []) | {"missing": []}, [part["ratio"] for part in parts]
    if None not in speeds:
        mean = statistics.geometric_mean(speeds)
        verdict |= {"ratio": mean, "met": mean >= target.bound}
    return verdict


def headline(results):
    *programs, mean = sections(results)[WHOLE]
    if mean["ratio"] is None:
        return "There is no geometric mean: a program or its peer was not measured."
    best, worst = (pick(programs, key=lambda v: v["ratio"]) for pick in (max, min))
    by_hand = [
        f"\n{v['row']} runs at {number(v['ratio'])} of the speed of graphs written by hand."
        for v in sections(results)[IN_DETAIL]
        if v["row"] in SERVED and v["ratio"] is not None
    ]
    return (
        f"Over {len(programs)} whole programs, gpuactors is {number(mean['ratio'])} times as fast "
        "as what one would otherwise write, by the geometric mean.\n"
        f"The best is {number(best['ratio'])} ({best['row']}), and the "
        f"worst {number(worst['ratio'])} ({worst['row']}).{''.join(by_hand)}"
    )


def sections(results):
    """{title: verdicts}"""
    found = {}
    for verdict in results["verdicts"]:
        found.setdefault(verdict["section"], []).append(verdict)
    return found


def number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def verdict_cells(verdicts):
    """The table of targets, with its heading."""
    yield "Row", OURS, "Best peer", "Ratio", "Target", "Met"
    for v in verdicts:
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
    shown = {}
    for verdict in results["verdicts"]:
        shown.setdefault(verdict["row"], {OURS}).add(verdict["peer"])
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
    """The whole report, without the targets that have no figure."""
    lines = []
    for title, found in sections(results).items():
        measured = [v for v in found if v["ours"] is not None or v["ratio"] is not None]
        cells = list(verdict_cells(measured))
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += [f"{title}: {len(measured)} of {len(found)} targets have a figure"]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells if measured]
        lines += [""]
    lines += [*(f"{row} ({unit}): {listed(v)}" for row, unit, v in other_rows(results)), ""]
    lines += [headline(results)]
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
    for title, loss in zip(titles, losses, strict=True):
        share, detail = max(TRACEBACK_CHARACTERS // len(losses), 200), loss["detail"].strip()
        lines += [title, detail if len(detail) <= share else f"...{detail[len(detail) - share :]}"]
    return "\n".join(lines)
