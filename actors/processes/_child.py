"""The parent's side of one process that a template starts, and of all that this starts in turn."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import select
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._core._clock import running_time
from ..wire import SocketPair, load_error
from . import _family
from ._process import Process
from ._stopping import Stop, pass_on
from ._template_server import ANSWER_BYTES
from ._watched import HOLD, SWEPT, door_name, is_this_user

_PF_EXITING = 0x4
# A signal that the template got this recently is taken to be the one that is now being passed on.
_SAME_SIGNAL_SECONDS = 5.0
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Child:
    """One thread waits for it, signals it and stops it. Any may `kill` it.

    Attributes:
        pid: Zero until the template has started it.
        refusal: Why it could not be started, for `load_error`.
        ready: What the template or the fork reported once its imports were done.
        status: Its exit status once it has ended, or None if the template died first.
        is_known_ended: What `has_ended` last said.
        failed_orphans: How each of its descendants failed that had outlived its own parent.
    """

    def __init__(
        self, channel: SocketPair | socket.socket, tag: int, on_stop: Callable[[], None]
    ) -> None:
        self.pid = 0
        self.refusal: bytes | None = None
        self.ready: Any = None
        self.status: int | None = None
        self._pair, self._tag, self._on_stop = channel, tag, on_stop
        self._channel = channel.socket if isinstance(channel, SocketPair) else channel
        self.is_known_ended = self._stopped = False
        self.failed_orphans: list[str] = []
        self._needs_sweep, self._is_connected = True, True
        self._sent_to_all: dict[int, float] = {}  # When the template got each signal.
        self._stop: Stop | None = None

    @classmethod
    def adopt(cls, tag: int, record: str) -> Child:
        """Become the parent of a kept program, which may have ended, or raise why it was refused.

        With no `status` once it has ended, it was lost with its template or the machine.
        """
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        child = cls(channel, tag, lambda: None)
        if channel.connect_ex(door_name(tag)) == 0 and is_this_user(channel):
            while (news := child._receive())[0] != "adopted" and child._is_connected:
                child._take(*news)
            if child._is_connected:
                return child
        child.leave()  # Its id may be another process's by now.
        with contextlib.suppress(OSError, pickle.UnpicklingError, EOFError):
            for news in pickle.loads(Path(record).read_bytes()):
                child._take(*news)
        if child.refusal is not None:
            raise load_error(child.refusal)
        if child.status is None:
            _family.kill_all(-1, tag)
        return child

    def hold(self, descriptors: Sequence[int]) -> bool:
        """Have the template keep these open while it runs, and close earlier ones."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._channel, [HOLD], descriptors, socket.MSG_NOSIGNAL)
            return True
        return False

    def leave(self) -> None:
        """Be its parent no more. Only a kept program survives that."""
        self.is_known_ended, self._stopped, self._is_connected = True, True, False
        with contextlib.suppress(OSError):  # Closing is not enough, since a fork may have a copy.
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()
        self._on_stop()

    def fileno(self) -> int:
        """Readable when `has_ended` has news. Do not wait for it after that."""
        return self._channel.fileno()

    def has_ended(self, timeout: float | None = 0) -> bool:
        """Take in the template's news, waiting that long for some. A stop advances only here."""
        if self._stop is not None:
            self._stop.advance()
        while self._is_connected and self._is_readable(0 if self.is_known_ended else timeout):
            self._take(*self._receive())
            timeout = 0
        return self.is_known_ended

    def is_exiting(self) -> bool:
        """True from before its sockets close, so before any other process can fail of its death."""
        if self.is_known_ended or not (stat := _family.stat_of(self.pid)):
            return True
        return stat[0] == b"Z" or bool(int(stat[6]) & _PF_EXITING)

    def is_suspended(self) -> bool:
        return not self.is_known_ended and _family.stat_of(self.pid)[:1] == [b"T"]

    def only_waits(self) -> bool:
        """Whether it is a shell that has run its text, and stays only to collect its `&` commands.

        Such a shell says so with `exec </`, since no program has a folder for its stdin.
        """
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/fd/0") == "/"
        return False

    def has_remains(self) -> bool:
        """False once the template has collected all that it started, and so has told of them."""
        # One may have forked and ended during the first listing.
        return self._is_connected and bool(self.pids() or self.pids())

    def was_told_to_stop(self) -> bool:
        """Whether a request to stop has killed it, or has gone to every process, as Slurm's do."""
        return any(n in self._sent_to_all or self.status == -n for n in _STOP_SIGNALS)

    @property
    def family(self) -> _family.Family:
        return _family.Family(self.pid, self._tag)

    def pids(self) -> list[int]:
        """Its own, and those of all that it has started."""
        may_have_any = self.pid and self._needs_sweep and not self._stopped
        return _family.members(self.pid, self._tag) if may_have_any else []

    def processes(self) -> list[Process]:
        """It, and all that it has started, as far as they still run."""
        found = []
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                found.append(Process(pid, self.pid))
        return found

    def pass_on(self, number: int) -> None:
        """Send a signal that is no request to stop, unless every process has just had it."""
        if not self._has_just_had(number):
            pass_on(self.processes(), number)

    def ask_to_stop(self, number: int, grace: float, has_begun: bool) -> None:
        """Signal its main programs, unless every process has just had such a signal."""
        if not any(map(self._has_just_had, _STOP_SIGNALS)):
            self._stop = Stop(self.processes, number, grace, has_begun)
            return
        for process in self.processes():
            process.send(signal.SIGCONT)

    def kill(self) -> None:
        """Kill its process group, without waiting. `stop` must follow."""
        if self.pid and not self._stopped:
            _family.send(-self.pid, signal.SIGKILL)
            if not self.is_known_ended:  # A new fork has no group of its own yet.
                _family.send(self.pid, signal.SIGKILL)

    def stop(self) -> str:
        """Kill it and whatever it started, which may be holding the device. Says how it ended."""
        if self._stopped:
            return self.describe_end()
        self._stop = None
        self.kill()
        while self.pid and not self.has_ended(None):
            pass
        self._stopped = True
        if self.pid:  # Unless it is told that nothing is left, the template sweeps too.
            with contextlib.suppress(OSError, MemoryError):
                if self._needs_sweep:
                    _family.kill_all(self.pid, self._tag)
                self._channel.send(SWEPT, socket.MSG_NOSIGNAL)
        self.leave()
        return self.describe_end()

    def describe_end(self) -> str:
        if self.status is None:
            return "was killed, because the template process that started it had died"
        return describe_status(self.status)

    def _has_just_had(self, number: int) -> bool:
        return running_time() - self._sent_to_all.get(number, -math.inf) < _SAME_SIGNAL_SECONDS

    def _is_readable(self, timeout: float | None) -> bool:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def _receive(self) -> tuple[str, Any]:
        with contextlib.suppress(ConnectionResetError):
            if data := self._channel.recv(ANSWER_BYTES):
                news: tuple[str, Any] = pickle.loads(data)
                return news
        self._is_connected = False
        return "ended", (self.status, self._needs_sweep)

    def _take(self, kind: str, detail: Any) -> None:
        if kind == "started":
            self.pid = detail
        elif kind == "ready":
            self.ready = detail
        elif kind == "refused":
            self.refusal = detail
        elif kind == "orphan failed":
            self.failed_orphans.append(describe_status(detail))
        elif kind == "signalled":
            self._sent_to_all[detail] = running_time()
        else:
            self.is_known_ended, (self.status, self._needs_sweep) = True, detail


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"
