"""A supervised service as the exit and `shutdown` see it.

Their registries hold this and not the Supervisor, which only its users may keep alive.
"""

from __future__ import annotations

import contextlib
import time

from .._core import _notifier
from .._core._call import Call
from .._core._waits import time_left
from .._errors import ClosedError
from .._ids import ServiceId
from .._lifecycle import _drain, _exit
from ._monitor import ChildMonitor

# How long the exit waits for a killed child to be gone.
_KILL_PATIENCE = 1.0


class ExitClient:
    def __init__(self, service_id: ServiceId, monitor: ChildMonitor) -> None:
        self.service_id = service_id
        self._monitor = monitor

    def start(self, owned: bool) -> None:
        """Register, unless its owner will close it, and start the monitor's thread."""
        try:
            _notifier.retain(self)
            if not owned:
                _exit.arm()
                _exit.clients[self] = _drain.supervised[self] = None
                _exit.check_open(self.service_id)  # The exit either sees this or is seen here.
            _notifier.start_thread(self._run_monitor, f"{self.service_id} monitor")
        except BaseException:
            self._leave()
            raise

    def _run_monitor(self) -> None:
        try:
            self._monitor.run()
        finally:
            self._leave()

    def _leave(self) -> None:
        _exit.clients.pop(self, None)
        _drain.supervised.pop(self, None)
        _notifier.release(self, 0)

    def begin_close(self) -> Call[None]:
        return self._monitor.begin_close()

    def begin_exit(self) -> None:
        self._monitor.exiting = True

    def finish_exit(self, timeout: float) -> list[str]:
        monitor, deadline = self._monitor, time.monotonic() + timeout
        if not monitor.closing:
            self._await_quiet(deadline, deadline - timeout / 2)
            monitor.close_unasked()
        return self.close_within(time_left(deadline), "the process is exiting")

    def close_within(self, timeout: float | None, occasion: str) -> list[str]:
        monitor = self._monitor
        if monitor.begin_close()._wait(timeout):
            return []
        stats = monitor.stats()
        monitor.why_closed = f"was abandoned: {occasion}."
        monitor.kill()._wait(_KILL_PATIENCE)
        doing = f"running {stats.running} for {stats.running_for:.1f} s" if stats.running else ""
        return [
            f"{self.service_id}: {doing or 'not closed'}, with {stats.pending} messages waiting"
        ]

    def _await_quiet(self, deadline: float, callbacks_deadline: float) -> None:
        """Stay open while the done-callbacks of accepted calls send more.

        A callback that is stuck must leave the service time to close.
        """
        requests = self._monitor.requests
        with contextlib.suppress(ClosedError):
            while time.monotonic() < deadline:
                _notifier.catch_up(max(callbacks_deadline - time.monotonic(), 0))
                if not requests.open:
                    return
                self._monitor.post_flush()
                for request in requests.requests():
                    request._wait(time_left(deadline))
