"""The template: a process that starts children for its parent, and kills them if that dies.

It has one thread, so it is safe to fork. Each request brings a socket of its own, on which the
template tells of the new process: `started` or `refused`, `signalled` whenever the template itself
gets a signal, and `ended`. `ready` follows a program's start, and a fork's import of the user's
modules. The parent answers `SWEPT` once nothing of the process is left. Kept children are
not killed, and the template stays until they have gone: see `_watched`.

With nothing to preload it stays as small as an interpreter can be. So it loads this folder under
another name, and this file may import only modules that need nothing but the standard library.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import io
import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from . import _family
from ._child_signals import LEFT_TO_PARENT, do_nothing, follow_parent, restore_defaults
from ._imports import ParentsModules
from ._inheritance import Inheritance
from ._preload import Preloader, is_installed
from ._spawn import spawn
from ._watched import HOLD, SWEPT, Kept, Watched, close_all, tell

REQUEST_BYTES = ANSWER_BYTES = 64 << 10
IN_FILE = b"F"  # In place of a larger request, which then comes in a file.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MOST_DESCRIPTORS = 253  # Linux's limit for one message.
_DESCRIPTORS_PER_KILL_PIPE = 16  # Of the limit, so that the pipes take an eighth of it at most.
# Of a process in the background, which its script may well have ended with `kill`.
_NO_FAILURE = 0, -signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGPIPE
_CAUGHT = (*LEFT_TO_PARENT, signal.SIGCHLD, _family.LOOK_FOR_PARENT)


class Settings(NamedTuple):
    """See `Template`. `left_to_forks` are libraries that cannot be imported ahead."""

    preload: tuple[str, ...]
    left_to_forks: tuple[str, ...]
    imports: tuple[str, ...]
    hooks: tuple[str, ...]


class StartRequest(NamedTuple):
    """What to start: a fork if there is an `entry`, else a program, or with no `argv`, nothing.

    Attributes:
        variables: The whole environment. A fork also keeps what the imports have set.
        argv: The program, or a fork's `sys.argv`.
        outputs: How many of the first descriptors are for its stdout and stderr. One is for both.
        record: Makes it a kept program. Its door and what to hold for it follow its output.
        entry: What the fork calls with its descriptors. If empty, it only does its imports.
        modules: The parent's `module_files`.
        limits: A program's `nice`, `cores` and `resources`, if not the template's.
        lease: See `Template.lease`.
    """

    variables: dict[str, str] | None = None
    folder: str | None = None
    argv: list[str] | None = None
    entry: str | None = None
    path: list[str] | None = None
    modules: dict[str, str | None] | None = None
    as_job: bool = False
    tag: int = 0
    record: str | None = None
    umask: int = -1
    limits: dict[str, Any] | None = None
    outputs: int = 0
    lease: str | None = None


def main(requests: int, parent: int, argv: list[str], settings: tuple[Any, ...]) -> None:
    sys.argv[:] = argv
    server = TemplateServer(parent, requests, Settings(*settings))
    server.serve()()
    if server.inheritance is not None:
        server.inheritance.exit_fork()


class TemplateServer:
    """`inheritance` stays None if it imports nothing. Its forks then exit as any interpreter."""

    def __init__(self, parent: int, requests: int, settings: Settings) -> None:
        self.inheritance: Inheritance | None = None
        self._parent, self._settings = parent, settings
        self._requests = socket.socket(fileno=requests)
        self._requests.set_inheritable(False)
        self._environment = dict(os.environ)
        self._preloader = Preloader(settings.left_to_forks)
        self._by_channel: dict[int, Watched] = {}
        self._running: dict[int, Watched] = {}  # By process id.
        self._refusal: BaseException | None = None
        self._signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()
        self._poller.register(self._signals[0], select.POLLIN)
        self._poller.register(self._requests, select.POLLIN)
        self._prctl = ctypes.CDLL(None).prctl
        self._adopts_orphans = False
        self._lease: int | None = None  # Its file.

    def serve(self) -> Callable[[], None]:
        """Returns only in a fork, with what that is to do."""
        _family.set_tag(None)  # If the parent is itself a child, this must outlive it to clean up.
        self._catch_signals(self._leave_if_unwanted)
        self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_family.LOOK_FOR_PARENT))
        self._adopts_orphans = self._prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._leave_if_unwanted()
        try:
            for name in self._settings.preload:
                self._preloader.preload(name)
                self._call_hooks("check_import", name)
        except BaseException as error:
            self._refusal = error
        # From here the loop looks for the parent's death, so that it never cuts a start in half.
        self._catch_signals(do_nothing)
        signal.signal(signal.SIGCHLD, do_nothing)
        signal.set_wakeup_fd(self._signals[1], warn_on_full_buffer=False)
        # The signal also comes when only the thread that started this process has ended.
        while (self._requests.fileno() >= 0 and os.getppid() == self._parent) or self._kept():
            for fd, _ in self._poller.poll(self._check_lease()):
                if fd == self._signals[0]:
                    self._reap()
                elif fd in self._by_channel:
                    self._hear(self._by_channel[fd])
                elif (work := self._take_request()) is not None:
                    return work
            for child in self._kept():
                if child.is_over():
                    self._unlist(child)
                    child.close()
        self._leave()

    def _check_lease(self) -> float | None:
        """Leave if it has run out. Otherwise say in how many milliseconds to look again."""
        if self._lease is None:
            return None
        if (left := struct.unpack("d", os.pread(self._lease, 8, 0))[0] - time.monotonic()) <= 0:
            self._leave()
        return float(left * 1000)

    def _kept(self) -> list[Kept]:
        return [child for child in self._by_channel.values() if isinstance(child, Kept)]

    def _call_hooks(self, function: str, *args: str) -> None:
        for module in self._settings.hooks:
            getattr(importlib.import_module(module), function)(*args)

    def _catch_signals(self, handler: Any) -> None:
        """Replace our own handlers, and leave those that a preloaded library has set."""
        ours = do_nothing, self._leave_if_unwanted, signal.default_int_handler
        for number in _CAUGHT:
            if signal.getsignal(number) in (*ours, signal.SIG_DFL, signal.SIG_IGN):
                signal.signal(number, handler)

    def _leave_if_unwanted(self, *_: object) -> None:
        poller = select.poll()
        poller.register(self._requests, select.POLLHUP)
        if os.getppid() != self._parent or poller.poll(0):
            self._leave()

    def _leave(self) -> NoReturn:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            for child in self._running.values():  # All at once first, since a sweep may wait.
                _family.send(-child.pid, signal.SIGKILL)
            for child in self._by_channel.values():
                _family.kill_all(child.pid, child.tag)
            signal.alarm(round(_family.PATIENCE))  # For an exit handler that hangs.
            self._reap()  # A parent that is a container's first process would inherit zombies.
            atexit._run_exitfuncs()
        finally:
            os.killpg(0, signal.SIGKILL)  # Itself, and what an import may have started.
            os._exit(0)

    def _reap(self) -> None:
        """Collect children, and the orphans among their descendants."""
        self._report_signals()
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._report_signals()  # One may have come since, and be what ended it.
                status = ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)
                if (child := self._running.pop(ended.si_pid, None)) is None:
                    self._report_orphan(ended.si_pid, status)  # While it still has its marks.
                os.waitpid(ended.si_pid, 0)
                if child is not None:
                    child.ended_at, child.is_gone = time.monotonic(), not self._may_have_orphans()
                    if child.is_gone:
                        child.hold([])
                    child.tell("ended", (status, not child.is_gone))

    def _report_orphan(self, pid: int, status: int) -> None:
        if status in _NO_FAILURE:
            return
        patience = 0 if status > 0 and _was_begun_with_ampersand(pid) else _family.HELPERS_PATIENCE
        for child in self._by_channel.values():
            is_due = time.monotonic() >= child.ended_at + patience
            if is_due and _family.is_member(pid, child.pid, child.tag):
                child.tell("orphan failed", status)

    def _report_signals(self) -> None:
        """Nobody signals this process but those who signal every process of a job or service."""
        with contextlib.suppress(BlockingIOError):
            for number in LEFT_TO_PARENT.intersection(os.read(self._signals[0], 4096)):
                for child in self._by_channel.values():
                    child.tell("signalled", number)

    def _may_have_orphans(self) -> bool:
        """Whatever outlives a child becomes this process's child, or descends from one that does.

        With none of those there is no need to sweep, which looks at every process on the machine.
        """
        try:
            with open("/proc/thread-self/children", "rb") as file:
                children = map(int, file.read().split())
        except OSError:  # Some kernels are built without that file.
            return True
        return not (self._adopts_orphans and all(pid in self._running for pid in children))

    def _hear(self, child: Watched) -> None:
        word, descriptors = b"", list[int]()
        self._unlist(child)
        with contextlib.suppress(OSError):  # As from a door.
            word, descriptors, _, _ = socket.recv_fds(child.channel, len(SWEPT), _MOST_DESCRIPTORS)
        if word == HOLD:
            child.hold(descriptors)
            self._list(child)
            return
        if isinstance(child, Kept) and word != SWEPT:
            if child.has_parent:
                child.lose_parent()
            else:
                child.answer_door()
            self._list(child)
            return
        child.close()
        if word != SWEPT:
            _family.send(child.pid, signal.SIGKILL)  # A new fork may not have its marks yet.
            with contextlib.suppress(OSError):
                _family.kill_all(child.pid, child.tag)

    def _take_request(self) -> Callable[[], None] | None:
        data, descriptors, flags, _ = socket.recv_fds(
            self._requests, REQUEST_BYTES, _MOST_DESCRIPTORS
        )
        if not data:
            self._poller.unregister(self._requests)
            self._requests.close()
            return None
        if flags & socket.MSG_CTRUNC:  # Out of descriptors. The parent sees its socket close.
            close_all(descriptors)
            return None
        for fd in descriptors:
            os.set_inheritable(fd, False)
        channel = socket.socket(fileno=descriptors.pop(0))
        try:
            if data == IN_FILE:
                with open(descriptors.pop(0), "rb") as file:
                    file.seek(0)
                    data = file.read()
            request = StartRequest(*pickle.loads(data))
            if self._lease is None and request.lease is not None:
                self._lease = os.open(request.lease, os.O_RDONLY)
            if self._refusal is not None:
                raise self._refusal
            if request.argv is None:
                tell(channel, "ready", self._describe_imports())
                channel.close()
            elif request.entry is None:
                self._start_program(request, channel, descriptors)
            elif pid := self._fork(request):
                self._watch(Watched(channel, request.tag, pid))
            else:
                return lambda: self._run_fork(request, channel, descriptors)
        except BaseException as error:
            tell(channel, "refused", _dump(error, "in the template process"))
            channel.close()
        close_all(descriptors)
        return None

    def _start_program(
        self, request: StartRequest, channel: socket.socket, descriptors: list[int]
    ) -> None:
        child = Watched(channel, request.tag)
        if request.record is not None:
            child = Kept(channel, request.tag, request.record, descriptors[1])
            child.hold(descriptors[2:])
            del descriptors[2:]
        try:
            child.pid = spawn(
                request.argv or [],
                request.variables or {},
                request.folder,
                descriptors[: request.outputs],
                request.tag,
                request.umask,
                request.limits,
            )
        except BaseException as error:
            child.tell("refused", _dump(error, "in the template process"))
            child.close()
        else:
            self._watch(child)
            child.tell("ready", True)

    def _describe_imports(self) -> tuple[set[str], set[str], list[str], bool]:
        libraries = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
        has_own_modules = not all(map(is_installed, self._settings.preload))
        preloader = self._preloader
        return preloader.variables_read, libraries, preloader.left_threads, has_own_modules

    def _watch(self, child: Watched) -> None:
        if len(self._by_channel) < os.sysconf("SC_OPEN_MAX") // _DESCRIPTORS_PER_KILL_PIPE:
            with contextlib.suppress(OSError):
                child.make_kill_pipe()
        self._running[child.pid] = child
        self._list(child)
        child.tell("started", child.pid)

    def _list(self, child: Watched) -> None:
        self._by_channel[child.channel.fileno()] = child
        self._poller.register(child.channel, select.POLLIN)

    def _unlist(self, child: Watched) -> None:
        del self._by_channel[child.channel.fileno()]
        self._poller.unregister(child.channel)

    def _fork(self, request: StartRequest) -> int:
        if self.inheritance is None and (self._settings.preload or self._settings.imports):
            for name in self._settings.imports:
                importlib.import_module(name)
            self._call_hooks("before_forks")
            self.inheritance = Inheritance(self._preloader.exit_handlers)
        if request.folder is not None:
            os.chdir(request.folder)  # Here, where a failure can be reported.
        template, pid = os.getpid(), -1
        signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        _family.set_tag(request.tag)  # Inherited, so the fork has it from its first instant.
        try:
            pid = os.fork()
        finally:
            if pid:
                _family.set_tag(None)
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if not pid:
            os.setsid()
            self._prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() != template:
                os._exit(1)
        return pid

    def _run_fork(
        self, request: StartRequest, channel: socket.socket, descriptors: list[int]
    ) -> None:
        with channel:
            try:
                outputs, descriptors = (
                    descriptors[: request.outputs],
                    descriptors[request.outputs :],
                )
                if outputs:
                    os.dup2(outputs[0], 1)
                    os.dup2(outputs[-1], 2)
                    close_all(outputs)
                self._become_child(request)
                for name in () if request.as_job else self._settings.preload:
                    importlib.import_module(name)
                    self._call_hooks("check_import", name)
            except BaseException as error:
                tell(channel, "refused", _dump(error, f"in process {os.getpid()}"))
                return
            tell(channel, "ready", True)
        if request.entry:
            module, _, function = request.entry.partition(":")
            getattr(importlib.import_module(module), function)(*descriptors)

    def _become_child(self, request: StartRequest) -> None:
        signal.set_wakeup_fd(-1)
        restore_defaults(_CAUGHT)
        close_all(self._signals if self._lease is None else (*self._signals, self._lease))
        self._requests.close()
        for child in self._by_channel.values():
            child.close()
        variables = request.variables or {}
        for name in self._environment.keys() - variables.keys():
            os.environ.pop(name, None)
        os.environ.update(variables.items() - self._environment.items())
        sys.argv[:], sys.path[:] = request.argv or [], request.path or []
        sys.path_importer_cache.clear()  # Folders may have been made since the template looked.
        ParentsModules(request.modules or {}).install()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # This process may be killed at any time.
        if self.inheritance is not None:
            self.inheritance.disown()
            self._call_hooks("after_fork")
        if not request.as_job:
            follow_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _was_begun_with_ampersand(pid: int) -> bool:
    """A shell starts such a command with SIGQUIT ignored, and programs leave that as it is."""
    stat = _family.stat_of(pid)
    return bool(stat and int(stat[30]) >> (signal.SIGQUIT - 1) & 1)


def _dump(error: BaseException, where: str) -> bytes | None:
    """None if it is short of descriptors for the import. The parent then sees its socket close."""
    try:
        dump_error = importlib.import_module("gpuactors.actors.wire").dump_error
    except (OSError, ImportError):
        return None
    data: bytes = dump_error(error, where)
    if len(data) > ANSWER_BYTES // 2:
        data = dump_error(RuntimeError(repr(error)[:1000]), where)
    return data
