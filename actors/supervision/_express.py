"""A second socket, on which a lone blocking caller reads its own answer.

Waking a thread costs more than the rest of a small call. This saves waking the keeper, and in the
child the runner saves waking the main thread by listening for the next such call itself.

Invariant: an answer that its caller does not finish with is still there for the keeper.
"""

from __future__ import annotations

import collections
import select
import socket
import time

from ._wire import DONT_WAIT, PACKET_BYTES, Packet, parse

PATIENCE = 0.01
"""How long a caller waits here before it leaves its answer to the keeper."""
# After this long the keeper takes over unasked: Ctrl-C can stop a caller from asking.
_LONGEST_ATTENDANCE = 1.0
# Covers an empty call and the other side's wake-up, so that both can get back to spinning.
_SPIN = 0.0002
_MOST_MISSES = 10


class Listener:
    """Waits for a socket to be readable, by spinning at first for as long as that pays.

    On busy cores a spinner only keeps the other process from running, so after each miss in a
    row it skips twice as many spins. One thread uses it at a time.
    """

    def __init__(self, link: socket.socket) -> None:
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        self._misses = self._skips = 0

    def wait(self, seconds: float) -> bool:
        if self._skips:
            self._skips -= 1
        else:
            end = time.monotonic() + _SPIN
            while time.monotonic() < end:
                if self._poller.poll(0):
                    self._misses = 0
                    return True
            self._misses = min(self._misses + 1, _MOST_MISSES)
            self._skips = (1 << self._misses) // 8
        return bool(self._poller.poll(seconds * 1000))


class Express:
    def __init__(self) -> None:
        self._unread: collections.deque[bytes] = collections.deque()
        self._attendant: dict[int, object] = {}
        self._attended_until = 0.0
        self.socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in self.socket, self.far_end:
            end.setblocking(True)
        self._listener = Listener(self.socket)

    def __del__(self) -> None:
        if hasattr(self, "socket"):
            self.socket.close()
            self.far_end.close()

    # For callers.

    def attend(self, who: object) -> bool:
        """Become the one caller who reads here, if there is none."""
        if self._attendant.setdefault(0, who) is not who:
            return False
        self._attended_until = time.monotonic() + _LONGEST_ATTENDANCE
        return True

    def peek(self) -> Packet | None:
        """Wait a little for a packet. It stays unread until `discard`."""
        self._listener.wait(PATIENCE)
        try:
            # All in C, so that Ctrl-C cannot fall between receiving it and keeping it.
            self._unread.extend(map(self.socket.recv, (PACKET_BYTES,), (DONT_WAIT,)))
            data = self._unread[-1]
        except (OSError, IndexError):
            return None
        return parse(data) if data else None

    def discard(self) -> None:
        try:  # noqa: SIM105
            self._unread.pop()
        except IndexError:
            pass  # The keeper has taken it.

    def leave(self, who: object) -> None:
        if self._attendant.get(0) is who:
            self._attended_until = 0.0
            del self._attendant[0]

    # For the keeper.

    def is_attended(self, now: float) -> bool:
        return now < self._attended_until

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def take_all(self) -> list[Packet]:
        found = []
        while True:
            try:
                data = self._unread.popleft()
            except IndexError:
                try:
                    if not (data := self.socket.recv(PACKET_BYTES, DONT_WAIT)):
                        break
                except BlockingIOError:
                    break
            if data:
                found.append(data)
        return [parse(data) for data in found]
