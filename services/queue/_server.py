"""The queue's process. It may end at any instant, so it never closes its pools."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from gpuactors._background import Listener

from ._input import BadInput, Failure
from ._limits import can_grant
from ._queue import Queue
from ._requests import Requests, read_commands
from ._status import Meters

_IDLE_SECONDS = 30.0
_ATTEND_SECONDS = 1.0


def serve(listener: Listener) -> NoReturn:
    with contextlib.suppress(OSError):  # The command that started it may have been confined.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    try:
        Server(listener, Queue(Path(listener.folder))).run()
    except BadInput as error:  # The command shows the log's last line.
        print(error, flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Server:
    def __init__(self, listener: Listener, queue: Queue) -> None:
        self._listener, self._queue, self._requests = listener, queue, Requests(queue)
        self._callers: set[socket.socket] = set()
        self._meters = Meters(queue.pools.main.devices.values() if queue.pools.main else ())

    def run(self) -> NoReturn:
        queue, busy_at = self._queue, time.monotonic()
        with queue.lock:
            queue.recover()
        if queue.scheduler:
            threading.Thread(target=self._stay_connected, daemon=True).start()
        while not queue.store.is_removed():
            self._meters.refresh(_ATTEND_SECONDS)
            with queue.lock:
                if failure := next(filter(None, (p.failure for p in queue.pools.opened)), None):
                    raise failure
                queue.attend()
                if is_busy := bool(self._callers) or queue.is_busy:
                    busy_at = time.monotonic()
                elif time.monotonic() >= busy_at + _IDLE_SECONDS:
                    with contextlib.suppress(Failure), queue.store.transaction(sync=False):
                        queue.store.erase_spent_surroundings()
                    queue.store.close()
                    os._exit(0)
            if select.select(
                [self._listener], [], [], _ATTEND_SECONDS if is_busy else _IDLE_SECONDS
            )[0]:
                busy_at = time.monotonic()
                self._accept()
        os._exit(0)  # No command could find or cancel what it went on to start.

    def _stay_connected(self) -> NoReturn:
        while True:
            time.sleep(_ATTEND_SECONDS)
            if self._queue.is_cut_off:
                self._queue.open_devices()

    def _accept(self) -> None:
        if (caller := self._listener.accept()) is not None:
            self._callers.add(caller)
            threading.Thread(target=self._serve, args=(caller,), daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        try:
            with contextlib.suppress(ConnectionError), caller, caller.makefile("rb") as lines:
                if (line := lines.readline()).endswith(b"\n"):
                    self._answer(caller, *json.loads(line))
        finally:
            self._callers.discard(caller)

    def _answer(self, caller: socket.socket, verb: str, arguments: dict[str, Any]) -> None:
        try:
            if verb == "add":
                is_here = not self._queue.scheduler
                if is_here and not can_grant(
                    self._queue.limits, arguments["surroundings"]["limits"]
                ):
                    os._exit(0)  # The command starts the next process, which has its limits.
                given = (arguments[name] for name in ("surroundings", "source", "needs"))
                arguments["lines"] = read_commands(*given, *arguments.pop("work"), is_here=is_here)
            with self._queue.lock:
                self._queue.attend()
                answer = "done", getattr(self._requests, verb)(**arguments)
                if self._requests.needs_restart:
                    with contextlib.suppress(OSError):
                        _send(caller, answer)
                    os._exit(0)
            if verb == "status":
                self._meters.add_usage(answer[1]["devices"])
        except (BadInput, Failure) as error:
            answer = "refused" if isinstance(error, BadInput) else "failed", str(error)
        except Exception as error:
            traceback.print_exc()
            answer = "failed", f"the queue's process, {os.getpid()}, met {error!r}"
        _send(caller, answer)


def _send(caller: socket.socket, answer: tuple[str, Any]) -> None:
    caller.sendall(json.dumps(answer).encode() + b"\n")
