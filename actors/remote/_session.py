"""One child of a supervised service, and the socket to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from .._core._clock import running_time
from .._errors import WorkerLostError
from ..wire._exceptions import load_outcome
from ..wire._logs import LogRelay
from ..wire._packets import Packet, Receiver, SocketPair
from ..wire._payload import Payload
from ._protocol import Op

TICK = 0.2
"""A forked process can hold the socket open, so its closing is not the only sign of a death."""
# How long a child whose socket has closed may take to exit, and a closed one before it is named.
_EXIT_PATIENCE = 10.0


class FarProcess(Protocol):
    """What is at the other end of the socket. See `Child`."""

    pid: int
    is_known_ended: bool

    def fileno(self) -> int: ...
    def has_ended(self, timeout: float | None = 0) -> bool: ...
    def stop(self) -> str: ...


class Starts(Protocol):
    """What starts such processes. See `Starter`."""

    def start(
        self, descriptors: Sequence[int], is_wanted: Callable[[], bool]
    ) -> FarProcess | None: ...
    def close(self) -> None: ...


class ChildSession:
    """One thread at a time uses it.

    Attributes:
        successes: How many calls had succeeded before it, and `calls` how many had run.
        utilities: The outcome of its `utilities()`, once it `is_built`.
        loss: Why it is lost, if it has said so or has passed a limit.
        overran: The `Terms` of the call that passed its limit.
    """

    def __init__(self, child: FarProcess, pair: SocketPair, start_limit: float) -> None:
        self.child, self.pair = child, pair
        self.receiver, self.fd = Receiver(pair.socket), pair.socket.fileno()
        self.successes = self.calls = 0
        self.is_built = self.is_stopped = False
        self.utilities: Payload | None = None
        self.loss: BaseException | None = None
        self.overran: object = None
        self._start_limit, self._build_by = start_limit, running_time() + start_limit

    def take_notice(self, packet: Packet, logs: LogRelay) -> None:
        if packet.op == Op.BUILT:
            self.is_built, self.utilities = True, packet.payload()
        elif packet.op == Op.LOST:
            self.loss = self.loss or load_outcome(packet.payload(), "the constructor")[1]
        elif packet.op == Op.LOG and packet.files is not None:
            logs.take(packet.payload())

    def is_late(self, service: object) -> bool:
        """Whether its build has passed the limit, which is then its `loss`."""
        if is_late := running_time() >= self._build_by:
            self.loss = TimeoutError(
                f"{service} was not built within its start_limit of {self._start_limit:g} s, "
                "so its process was killed"
            )
        return is_late

    def await_exit(self, is_wanted: Callable[[], bool]) -> bool:
        """False if the child is slow to exit."""
        deadline = running_time() + _EXIT_PATIENCE
        while not self.child.has_ended(TICK) and is_wanted():
            if running_time() >= deadline:
                return False
        return True

    def stop(self, service: object) -> BaseException:
        """Kill the child, and say how it ended. Its last answers can still be read."""
        self.is_stopped, ended = True, self.child.stop()
        return WorkerLostError(f"the process of {service} ({self.child.pid}) {ended}")
