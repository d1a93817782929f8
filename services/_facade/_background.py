"""Finding or starting a background process that only this user can reach.

It needs only the standard library, and lies outside `actors` so that a command can use it without
importing that. A process is known by its private folder, which holds its socket, locks and log.

Invariants:
- At most one process serves a folder: it holds `process.lock` until it ends.
- A caller that has been greeted is the process's to serve. Any other tries again, so a process may
  end at any instant at which it has no greeted caller.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator, Mapping

RELEASE = "0.1.0"
LOG_NAME = "process.log"
_SOCKET_NAME = "socket"
_GREETING = struct.Struct("!32p32p")  # The release and the Python. Every release must keep it.
_PYTHON = "{}.{}".format(*sys.version_info)
_CREDENTIALS = struct.Struct("iII")
_LONGEST_ADDRESS = 107
_RLIMIT_LOCKS = 10
_PATIENCE = 60.0
_BOOT = "import sys; from gpuactors._background import _serve; _serve(*sys.argv[1:])"


class Unreachable(OSError):
    """Why the process cannot be used. The message is for the user."""


def private_folder(path: str) -> str:
    """Make the folder, or check that it is this user's and close it to others. Returns its path."""
    os.makedirs(path := os.path.abspath(path), 0o700, exist_ok=True)
    if (status := os.stat(path)).st_uid != os.geteuid():
        raise Unreachable(f"{path} belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(path, 0o700)
    return path


def connect(
    folder: str,
    entry: str,
    *,
    what: str,
    variables: Mapping[str, str] | None = None,
    same_python: bool = True,
    remedy: str | None = None,
) -> socket.socket:
    """A blocking stream socket to the folder's process, which is started if there is none.

    Args:
        folder: From `private_folder`.
        entry: "module:function". A new process calls it with its `Listener`, and ends when that
            returns. It has no terminal, its folder is "/", and its output goes to `LOG_NAME`.
        what: Names the process in errors.
        remedy: What to do about a process of another release, if not to end it.
        variables: A new process's environment, if not this one's.
    """
    deadline, has_started = time.monotonic() + _PATIENCE, False
    while time.monotonic() < deadline:
        if (peer := _dial(folder)) is None:
            with _start_lock(folder):
                if (peer := _dial(folder)) is None:
                    if has_started:
                        raise Unreachable(f"{what} did not start: {_last_words(folder)}")
                    has_started = True
                    _start(folder, entry, variables, what)
                    continue
        with contextlib.ExitStack() as unless_greeted:
            unless_greeted.enter_context(peer)
            if _is_greeted(peer, what, same_python, remedy):
                unless_greeted.pop_all()
                return peer
    raise Unreachable(f"{what} keeps ending: {_last_words(folder)}")


class Listener:
    """The process's end. Readable when `accept` may have a caller."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._lock = os.open(os.path.join(folder, "process.lock"), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)  # The last process may still be ending.
        self._socket = socket.socket(socket.AF_UNIX)
        with _address(folder) as address:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            self._socket.bind(address)
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> socket.socket | None:
        """Greet a caller, without waiting. None if there is none, or it is another user."""
        with contextlib.suppress(BlockingIOError, ConnectionError), contextlib.ExitStack() as stack:
            peer = stack.enter_context(self._socket.accept()[0])
            if credentials(peer)[1] == os.geteuid():
                greeting = _GREETING.pack(RELEASE.encode(), _PYTHON.encode())
                peer.sendall(greeting, socket.MSG_NOSIGNAL)
                stack.pop_all()
                return peer
        return None

    def close(self) -> None:
        """Greet no more. The next process starts once this one has ended."""
        self._socket.close()


def credentials(peer: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    data = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(data)
    return pid, user


@contextlib.contextmanager
def _address(folder: str) -> Iterator[str]:
    fd = os.open(folder, os.O_PATH)
    try:
        is_short = len(os.fsencode(path := f"{folder}/{_SOCKET_NAME}")) <= _LONGEST_ADDRESS
        yield path if is_short else f"/proc/self/fd/{fd}/{_SOCKET_NAME}"
    finally:
        os.close(fd)


def _dial(folder: str) -> socket.socket | None:
    with _address(folder) as address, contextlib.ExitStack() as unless_connected:
        peer = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
        try:
            peer.connect(address)
        except (FileNotFoundError, ConnectionError):
            return None
        unless_connected.pop_all()
    return peer


def _is_greeted(peer: socket.socket, what: str, same_python: bool, remedy: str | None) -> bool:
    pid, user = credentials(peer)
    if user != os.geteuid():
        raise Unreachable(f"{what} is another user's process")
    peer.settimeout(_PATIENCE)
    try:
        data = peer.recv(_GREETING.size)
    except ConnectionError:
        return False
    except TimeoutError:
        raise Unreachable(f"{what} does not answer. End it with `kill -9 {pid}`.") from None
    peer.settimeout(None)
    if len(data) < _GREETING.size:
        return False
    release, python = (field.decode() for field in _GREETING.unpack(data))
    if release != RELEASE or (same_python and python != _PYTHON):
        remedy = remedy or f"end it with `kill {pid}` and try again"
        raise Unreachable(
            f"{what} is of gpuactors {release} on Python {python}, and this is {RELEASE} on "
            f"{_PYTHON}. Use that one, or {remedy}."
        )
    return True


@contextlib.contextmanager
def _start_lock(folder: str) -> Iterator[None]:
    fd = os.open(os.path.join(folder, "start.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough, since a fork may have a copy.
        os.close(fd)


def _start(folder: str, entry: str, variables: Mapping[str, str] | None, what: str) -> None:
    """Returns once the new process listens, or has failed."""
    import subprocess

    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
    with open(os.open(os.path.join(folder, LOG_NAME), flags, 0o600), "wb") as log:
        try:
            subprocess.run(
                [sys.executable, "-P", "-c", _BOOT, folder, entry],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{what} still holds {folder}, but does not listen there") from None


def _last_words(folder: str) -> str:
    with open(path := os.path.join(folder, LOG_NAME), errors="replace") as log:
        return "".join(f"{line.strip()} " for line in log.readlines()[-1:]) + f"(see {path})"


def _serve(folder: str, entry: str) -> None:
    listener = Listener(folder)
    listening = os.pipe()
    if os.fork():  # So that it is no child of the caller, which may live long and never reap it.
        os.close(listening[1])
        os.read(listening[0], 1)
        os._exit(0)
    listener._socket.listen(socket.SOMAXCONN)  # Callers are told the id of whoever did this.
    for fd in listening:
        os.close(fd)
    os.chdir("/")
    # The caller may be part of a job, whose tag this is: see `processes/_family.py`.
    resource.setrlimit(_RLIMIT_LOCKS, (resource.getrlimit(_RLIMIT_LOCKS)[1],) * 2)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.SIGTERM, signal.SIGCHLD:  # The caller may have ignored them.
        signal.signal(number, signal.SIG_DFL)
    module, _, function = entry.partition(":")
    getattr(importlib.import_module(module), function)(listener)
