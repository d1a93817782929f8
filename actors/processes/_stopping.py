"""Signalling a job so that each of its main programs gets the signal once, and can still save.

The main programs are found from the top, by looking through shells, wrappers and whatever the
signal simply kills. What is beneath one, such as its loader workers or a launcher's ranks, is left
to it. What only reads its output, such as a `tee`, ends when that output does.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Iterator, Sequence

from .._core._clock import running_time
from ._family import HELPERS_PATIENCE
from ._process import Process


class _Tree:
    """A job's processes at one moment."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes = processes
        self._children: dict[int, list[Process]] = {process.pid: [] for process in processes}
        self.roots: list[Process] = []
        for process in processes:
            self._children.get(process.parent, self.roots).append(process)

    def children(self, process: Process) -> list[Process]:
        return self._children[process.pid]

    def reached(self, number: int, tops: Sequence[Process]) -> Iterator[Process]:
        """The main programs from those processes down, each before the shells above it."""
        for process in tops:
            if not self._only_reads_output(process):
                if self.is_looked_through(process, number):
                    yield from self.reached(number, self.children(process))
                if not (process.is_wrapper and self.children(process)):
                    yield process

    def is_looked_through(self, process: Process, number: int) -> bool:
        is_program = not (process.is_shell or process.is_wrapper)
        survives = process.handles(_signal_for(process, number))
        return bool(self.children(process)) and not (is_program and survives)

    def _only_reads_output(self, process: Process) -> bool:
        """True of `tee` in `train | tee`, but not of `train` in `cat data | train`."""
        writers = self._writers(process)
        if process.is_filter:
            return bool(writers)
        if process.handles(signal.SIGTERM) and not process.is_shell:
            return False
        return any(not writer.is_filter or self._writers(writer) for writer in writers)

    def _writers(self, reader: Process) -> list[Process]:
        return [other for other in self.processes if reader.input in other.outputs]


def _signal_for(process: Process, number: int) -> int:
    # A shell starts `program &` with SIGINT ignored. And after SIGINT, bash goes on to its next
    # command unless the signal killed the last one.
    if number in (signal.SIGINT, signal.SIGHUP) and (
        process.ignores(number) or process.only_pretends_to_handle(number)
    ):
        return signal.SIGTERM
    return number


def pass_on(processes: Sequence[Process], number: int) -> None:
    """Give a signal that is no request to stop to the main programs and shells that handle it."""
    tree = _Tree(processes)
    for process in tree.reached(number, tree.roots):
        if process.handles(number) and not process.only_pretends_to_handle(number):
            process.send(number)


class Stop:
    """Asks a job to stop. Call `advance` until the job has gone, or has been killed.

    A shell with a trap is held, by SIGSTOP, until the programs beneath it have ended. So it starts
    nothing more, and its trap neither signals them again nor removes their files while they save.
    Nothing waits for its turn longer than half the grace.

    If an earlier process `has_begun` it, the programs have had the signal, and the held shells not.
    """

    def __init__(
        self, processes: Callable[[], list[Process]], number: int, grace: float, has_begun: bool
    ) -> None:
        self._number, self._half_time = number, running_time() + grace / 2
        were_held = {one.pid for one in processes() if one.is_stopped} if has_begun else ()
        tree, reached = self._with_shells_stopped(processes)
        self._held: dict[Process, list[Process]] = {}  # With those that it waits for.
        for process in reached:
            if process.pid in were_held:
                self._held[process] = list(tree.reached(number, tree.children(process)))
            elif tree.is_looked_through(process, number) and not has_begun:
                beneath = list(tree.reached(number, tree.children(process)))
                # If it died above a stopped shell, the kernel might send their group SIGHUP.
                if process.handles(_signal_for(process, number)) or self._held.keys() & beneath:
                    self._held[process] = beneath
        self._programs = [one for one in reached if not tree.is_looked_through(one, number)]
        self._helpers = [
            one
            for one in tree.processes
            if not (one in reached or one.is_wrapper or (one.is_filter and one.input))
        ]
        self._helpers_due = math.inf
        for process in reversed(reached):  # Shells first, so that none sees its program end.
            if process not in self._held and not has_begun:
                process.send(_signal_for(process, number))
        for process in reversed(tree.processes):
            if process not in self._held:
                process.send(signal.SIGCONT)

    def advance(self) -> None:
        now = running_time()
        is_late = now >= self._half_time
        for shell, beneath in self._held.copy().items():
            if is_late or all(process.has_ended() for process in beneath):
                del self._held[shell]
                shell.send(_signal_for(shell, self._number))
                shell.send(signal.SIGCONT)
        if self._helpers_due == math.inf and all(one.has_ended() for one in self._programs):
            self._helpers_due = now + HELPERS_PATIENCE
        if now >= self._helpers_due:
            for helper in self._helpers.copy():
                # One with a handler may have had the signal from its program, and be saving.
                if is_late or not helper.handles(signal.SIGTERM):
                    self._helpers.remove(helper)
                    helper.send(signal.SIGTERM)

    def _with_shells_stopped(
        self, processes: Callable[[], list[Process]]
    ) -> tuple[_Tree, list[Process]]:
        """A listing that no shell can outdate by starting its next command."""
        stopped: set[int] = set()
        while True:
            tree = _Tree(processes())
            reached = list(tree.reached(self._number, tree.roots))
            if not (shells := [one for one in reached if one.is_shell and one.pid not in stopped]):
                return tree, reached
            for shell in shells:
                shell.send(signal.SIGSTOP)
                stopped.add(shell.pid)
