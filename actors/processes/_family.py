"""Finding and killing everything that a child started.

A process can leave its parent, its group, its session and its environment behind, but it keeps its
resource limits. So each child gets a random value, its tag, for a limit that Linux ignores.
"""

import contextlib
import os
import resource
import signal
import time
from typing import NamedTuple

_RLIMIT_LOCKS = 10
# A killed process holds its device until it has gone, but one that is stuck in a driver never goes.
PATIENCE = 2.0
# A program's helpers, such as its compile workers, end within this long of it, and not always well.
HELPERS_PATIENCE = 0.5
LOOK_FOR_PARENT = 63  # To a template. A real-time signal, which no service manager sends.


class Family(NamedTuple):
    """A child and all that descends from it, even through an untagged template of its own."""

    session: int
    tag: int

    def includes(self, pid: int) -> bool:
        while pid > 1 and not is_member(pid, *self):
            pid = int(stat[1]) if (stat := stat_of(pid)) else 0
        return pid > 1

    def pids(self) -> list[int]:
        """Without its templates, which must stay awake to kill their children if it is killed."""
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        pids = [pid for pid in pids if self.includes(pid) and is_alive(pid)]
        return [pid for pid in pids if is_member(pid, *self) or not _is_untagged(pid)]

    def freeze(self) -> list[int]:
        """Stop them all, and return them. One that is in a long system call stops only after it."""
        deadline, stopped = time.monotonic() + PATIENCE, None
        # One that still ran during the last listing may have forked.
        while (pids := self.pids()) != stopped:
            stopped = [pid for pid in pids if not send(pid, signal.SIGSTOP) or _is_stopped(pid)]
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
        return pids

    def thaw(self) -> None:
        for pid in reversed(self.pids()):  # Children first, so that no shell finds one stopped.
            send(pid, signal.SIGCONT)


def _is_untagged(pid: int) -> bool:
    return is_member(pid, -1, resource.getrlimit(_RLIMIT_LOCKS)[1])


def _is_stopped(pid: int) -> bool:
    return stat_of(pid)[:1] in ([b"T"], [b"t"])


def boot_id() -> str:
    """It differs between machines, and after a restart, which no process outlives."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def new_tag() -> int:
    return 1 << 61 | int.from_bytes(os.urandom(7))


def set_tag(tag: int | None) -> None:
    """Tag this process. Where the hard limit forbids it, only a session marks descendants."""
    with contextlib.suppress(OSError, ValueError):
        _, hard = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (hard if tag is None else tag, hard))


def kill_all(session: int, tag: int) -> None:
    """Kill every process of that session or with that tag. Raises if it cannot list them."""
    deadline = time.monotonic() + PATIENCE
    killed: set[int] = set()
    while True:
        found = {pid for pid in members(session, tag) if send(pid, signal.SIGKILL)}
        # One that was new to this pass may have forked since the listing.
        if found <= killed and (time.monotonic() > deadline or not any(map(is_alive, found))):
            return
        killed |= found
        time.sleep(0.001)


def members(session: int, tag: int) -> list[int]:
    """The processes of that session or with that tag, zombies too. Raises if it cannot list."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if is_member(pid, session, tag)]


def send(pid: int, number: int) -> bool:
    """Signal a process, or with a negative id a group. False if it has gone or is not ours."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def stat_of(pid: int) -> list[bytes]:
    """The fields of its /proc/PID/stat from the third, its state. Empty if it has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def is_alive(pid: int) -> bool:
    return stat_of(pid)[:1] not in ([], [b"Z"], [b"X"])


def is_member(pid: int, session: int, tag: int) -> bool:
    try:
        return os.getsid(pid) == session or resource.prlimit(pid, _RLIMIT_LOCKS)[0] == tag
    except OSError:
        return False  # It has gone, or is another user's.
