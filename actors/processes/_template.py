"""The parent's side of the template processes, which start every child."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import wire
from .._core._clock import running_time
from .._core._notifier import refuse_green_modules
from .._errors import WorkerLostError
from . import _family
from ._child import Child, describe_status
from ._child_signals import LEFT_TO_PARENT
from ._imports import Environment, fork_hooks, module_files, variables_read_natively
from ._lease import Lease
from ._template_server import IN_FILE, REQUEST_BYTES, Settings, StartRequest
from ._watched import door_name

# Its command line does not name this library, so that `pkill -f` on that name cannot pass for a
# signal to every process.
_BOOT = """\
import sys
if not sys.flags.safe_path:
    del sys.path[0]
import os, pickle
folder, sys.path[:], *settings = pickle.loads(os.read(int(sys.argv[1]), 1 << 20))
sys.modules["_template_process"] = type(sys)("_template_process")
sys.modules["_template_process"].__path__ = [folder]
from _template_process._template_server import main
main(int(sys.argv[1]), *settings)
"""
_SERVER = "gpuactors.actors.remote._server:main"
# How often a wait for the template asks whether its answer is still wanted.
_POLL_SECONDS = 0.05
_MOST_ARGUMENTS = 100  # That a preloaded library sees, since they must fit in one packet.
_MOST_IDLE_PROCESSES = 8  # Enough for a library that reads its rank, on a machine of eight GPUs.


class Template:
    """Starts processes cheaply. Any thread may use it.

    Libraries read variables as they are imported, so a fork comes only from a process that had
    the fork's values of those. There is usually one. Each starts with its first request, again if
    it has died, and ends when every `retain` has had its `release`.

    Args:
        preload: The user's modules. Their libraries are imported first, and they in each fork.
        imports: This library's modules, which are imported only once there is to be a fork.

    Attributes:
        lease: Set it before any child is asked for, to have them all killed when it runs out.
    """

    def __init__(
        self,
        preload: Sequence[str],
        imports: Sequence[str],
        start_limit: float | None,
    ) -> None:
        refuse_green_modules("a child process's monitor", "socket", "subprocess")
        self.preload = tuple(preload)
        self.start_limit = math.inf if start_limit is None else start_limit
        self._settings = Settings(self.preload, (), tuple(imports), tuple(fork_hooks))
        folder = None
        with contextlib.suppress(FileNotFoundError):
            folder = os.getcwd()
        self.environment = Environment.current(folder)
        self.modules: dict[str, str | None] | None = None  # If not this process's `module_files`.
        self.lease: Lease | None = None
        self._lock, self._preparing = threading.Lock(), threading.Lock()
        self._users = 0
        self._servers: list[_Server] = []  # The latest to have forked is last.
        self._is_prepared = False
        self._variables_read: set[str] = set()  # By the imports' Python code.
        self._prefixes_read = tuple(variables_read_natively)

    def retain(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._retire(self._servers)

    def starter(self) -> Starter:
        """For a supervisor. Its children have this process's environment of when this was made."""
        return Starter(self)

    def prepare(
        self,
        is_wanted: Callable[[], bool],
        variables: Mapping[str, str] | None = None,
        trial: Mapping[str, str] | None = None,
    ) -> None:
        """Import the libraries, once, or raise why that cannot be done.

        Args:
            variables: The environment that most forks will have.
            trial: With these further variables, try the user's own modules in a fork too.
        """
        place = self.environment._replace(variables=variables or self.environment.variables)
        while not self._preparing.acquire(timeout=_POLL_SECONDS):
            if not is_wanted():
                return
        try:
            while not self._is_prepared and is_wanted():
                self._survey(place, trial, is_wanted)
        finally:
            self._preparing.release()

    def run(self, argv: Sequence[str], place: Environment, outputs: Sequence[int]) -> Child:
        """Ask for a program. Follow with `await_start`. For `outputs`, see `StartRequest`."""
        request = StartRequest(
            dict(place.variables), place.folder, list(argv), outputs=len(outputs)
        )
        return self._request(request, outputs, None)

    def keep(
        self,
        argv: Sequence[str],
        place: Environment,
        output: int,
        tag: int,
        record: str,
        umask: int,
        limits: dict[str, Any] | None,
        held: Sequence[int],
    ) -> Child:
        """`run`, for a program that outlives this process. `Child.adopt` finds it again."""
        request = StartRequest(dict(place.variables), place.folder, list(argv), outputs=1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
            door.bind(door_name(tag))
            door.listen()
            request = request._replace(tag=tag, record=record, umask=umask, limits=limits)
            return self._request(request, (output, door.fileno(), *held), None)

    def fork(
        self,
        entry: str,
        descriptors: Sequence[int],
        place: Environment,
        variables: Mapping[str, str],
        *,
        as_job: bool = False,
        outputs: Sequence[int] = (),
    ) -> Child:
        """Ask for a fork that calls `entry`, "module:function". Follow with `await_start`.

        Args:
            variables: Those of this fork alone, which no native library reads as it is loaded.
            as_job: It has a script's signals, and its entry is to import what `preload` names.
        """
        request = StartRequest(
            variables={**place.variables, **variables},
            folder=place.folder,
            argv=list(map(str, sys.argv)),
            entry=entry,
            path=list(place.path),
            modules=self.modules or module_files(),
            as_job=as_job,
            outputs=len(outputs),
        )
        read = {name: variables[name] for name in variables.keys() & self._variables_read}
        at_import = place._replace(variables={**place.variables, **read})
        return self._request(request, [*outputs, *descriptors], at_import)

    def await_start(self, child: Child, is_wanted: Callable[[], bool]) -> bool:
        """Wait until it is `ready`. If it never is, or stops being wanted, it is stopped."""
        deadline = running_time() + self.start_limit
        with contextlib.ExitStack() as unless_ready:
            unless_ready.callback(child.stop)
            while is_wanted():
                ended = child.has_ended(_POLL_SECONDS)
                if child.refusal is not None:
                    raise wire.load_error(child.refusal)
                if child.ready is not None and (ended or child.pid):
                    unless_ready.pop_all()
                    return True
                if ended and child.pid:
                    raise WorkerLostError(f"a fork of {self} {child.describe_end()}")
                if ended:
                    raise WorkerLostError(f"{self} {self._describe_death()}")
                if running_time() >= deadline:
                    limit = f"the start_limit of {self.start_limit:g} s"
                    raise TimeoutError(f"{self} was not ready within {limit}")
        return False

    def __str__(self) -> str:
        preloading = f" that preloads {', '.join(self.preload)}" if self.preload else ""
        return f"the template process{preloading}"

    def _survey(
        self, place: Environment, trial: Mapping[str, str] | None, is_wanted: Callable[[], bool]
    ) -> None:
        """Learn what the imports did. If one started a thread, begin again without that one."""
        question = self._request(StartRequest(), (), place)
        if not self.await_start(question, is_wanted):
            return
        question.stop()
        variables_read, libraries, left_threads, has_own_modules = question.ready
        if left_threads:
            with self._lock:
                self._retire(self._servers)
            left = (*self._settings.left_to_forks, *left_threads)
            self._settings = self._settings._replace(left_to_forks=left)
            return
        if has_own_modules and trial is not None:
            child = self.fork("", (), place, trial)
            if self.await_start(child, is_wanted):
                child.has_ended(_family.PATIENCE)  # So that their exit handlers can clean up.
                child.stop()
        self._prefixes_read += tuple(f"{name.upper()}_" for name in libraries)
        self._variables_read, self._is_prepared = variables_read, True

    def _describe_death(self) -> str:
        for server in self._servers[-1:]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return describe_status(server.process.wait(_family.PATIENCE))
        return "could not take a request"

    def _request(
        self, request: StartRequest, descriptors: Sequence[int], place: Environment | None
    ) -> Child:
        tag, lease = request.tag or _family.new_tag(), self.lease.path if self.lease else None
        with self._lock:
            server = self._server_for(place)
            channel = server.send(request._replace(tag=tag, lease=lease), descriptors)
            server.tags.add(tag)
        return Child(channel, tag, functools.partial(server.tags.discard, tag))

    def _server_for(self, place: Environment | None) -> _Server:
        """One that imported with those variables. For a program, with no `place`, any will do."""
        self._retire([one for one in self._servers if one.process.poll() is not None])
        if place is None and self._servers:
            return self._servers[0]
        place = place or self.environment
        for server in self._servers:
            if not any(map(self._is_read_at_import, _changed(server.variables, place.variables))):
                self._servers.remove(server)
                break
        else:
            idle = [one for one in self._servers if not one.tags]
            self._retire(idle[:-_MOST_IDLE_PROCESSES])
            server = _Server(place, self._settings)
        self._servers.append(server)
        return server

    def _is_read_at_import(self, variable: str) -> bool:
        return variable in self._variables_read or variable.startswith(self._prefixes_read)

    def _retire(self, servers: list[_Server]) -> None:
        for server in servers.copy():
            self._servers.remove(server)
            server.stop()


class _Server:
    """One life of a template's process. `tags` are those of the children not yet stopped."""

    def __init__(self, place: Environment, settings: Settings) -> None:
        self.variables = place.variables
        self.tags: set[int] = set()
        self._pair = wire.SocketPair()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        argv, here = list(map(str, sys.argv[:_MOST_ARGUMENTS])), os.path.dirname(__file__)
        self._pair.socket.send(pickle.dumps((here, place.path, os.getpid(), argv, tuple(settings))))
        # It inherits the mask, so it is covered before it has run any code.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, LEFT_TO_PARENT)
        try:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, str(self._pair.far_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[self._pair.far_end.fileno()],
                env=place.variables,
                cwd=place.folder if place.folder and os.path.isdir(place.folder) else None,
                start_new_session=True,  # A terminal's Ctrl-C is for the parent to act on.
            )
        finally:
            self._pair.far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, request: StartRequest, descriptors: Sequence[int]) -> wire.SocketPair:
        """The template answers on the pair's socket. If it has died, that closes."""
        data, channel = pickle.dumps(tuple(request)), wire.SocketPair()
        if len(data) > REQUEST_BYTES:
            file = wire.shared_file("request")
            with open(file.fd, "wb", closefd=False) as writer:
                writer.write(data)
            data, descriptors = IN_FILE, [file.fd, *descriptors]
        with channel.far_end as far_end, contextlib.suppress(ConnectionError):
            rights = [far_end.fileno(), *descriptors]
            socket.send_fds(self._pair.socket, [data], rights, socket.MSG_NOSIGNAL)
        return channel

    def stop(self) -> None:
        with self._pair.socket, contextlib.suppress(OSError):
            self._pair.socket.shutdown(socket.SHUT_RDWR)
        self.process.send_signal(_family.LOOK_FOR_PARENT)  # In case it is still importing.
        try:
            self.process.wait(2 * _family.PATIENCE)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Starter:
    """Starts a supervisor's children, one after another. Only its monitor's thread uses it."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._retains = False

    def start(self, descriptors: Sequence[int], is_wanted: Callable[[], bool]) -> Child | None:
        """Start a child with those descriptors, unless it stops being wanted first."""
        template = self._template
        if not self._retains:
            self._retains = True
            template.retain()
        if template.preload:
            template.prepare(is_wanted)
        place = template.environment
        if not (place.folder and os.path.isdir(place.folder)):
            place = place._replace(folder=None)
        child = template.fork(_SERVER, descriptors, place, {})
        return child if template.await_start(child, is_wanted) else None

    def close(self) -> None:
        """There will be no more children."""
        if self._retains:
            self._retains = False
            self._template.release()


def _changed(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    # pytest changes this one for each test, and a suite's pool should not import again for that.
    return {name for name, _ in old.items() ^ new.items()} - {"PYTEST_CURRENT_TEST"}
