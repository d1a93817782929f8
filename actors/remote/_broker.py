"""The broker: the process that supervises a connected service for all of its clients.

It runs none of the user's code, so only the service's own process can crash or hang. It ends with
its last client, and leaves a signal to every process to them.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import select
import socket
import threading
from typing import Any

from gpuactors._background import Listener

from .._core import _notifier
from .._errors import ClosedError
from .._lifecycle._exit import DEFAULT_TIMEOUT
from ..processes import _family, make_template
from ..processes._child_signals import follow_parent
from ..wire import _exceptions
from ..wire._codec import ServiceCopy
from ..wire._exceptions import pack_outcome
from ..wire._logs import forward_logs
from ..wire._packets import Packet, Receiver, receive_payload, send_payload
from ..wire._payload import Payload
from ._client import BrokerLink
from ._protocol import Op, Setup
from ._relay import Relay, SharedEntry
from ._session import TICK

_PATIENCE = 10.0  # For the first client, and for each one's first word.


def main(listener: Listener) -> None:
    follow_parent()
    _exceptions.loads_users_errors = False
    fcntl.flock(os.open(listener.folder, os.O_RDONLY), fcntl.LOCK_SH)  # Or /tmp's cleaner may come.
    Broker(listener).serve()


class Broker:
    """The main thread accepts clients, and each has a thread that reads its requests."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._clients: dict[BrokerLink, None] = {}
        self._entry: SharedEntry | None = None
        self._lock, self._building = threading.Lock(), threading.Lock()
        self._is_ending, self._has_ended = False, os.eventfd(0, os.EFD_CLOEXEC)

    def serve(self) -> None:
        _notifier.retain(self)
        watched: list[Any] = [self._listener, self._has_ended]
        while select.select(watched, [], [], _PATIENCE)[0] or self._clients or self._is_ending:
            with self._lock, contextlib.suppress(OSError):  # Descriptors may be free again later.
                if self._is_ending:
                    self._listener.close()
                    os.eventfd_read(self._has_ended)
                    return
                if (stream := self._listener.accept()) is not None:
                    self._admit(BrokerLink(stream))

    def _admit(self, link: BrokerLink) -> None:
        try:
            self._clients[link] = None
            _notifier.start_thread(functools.partial(self._attend, link), "requests")
        except ClosedError:  # The others have their threads, and go on.
            del self._clients[link]
            link.stop()

    def _attend(self, link: BrokerLink) -> None:
        close = connection = None
        try:
            link.stream.settimeout(_PATIENCE)
            if fds := socket.recv_fds(link.stream, 1, 1)[1]:
                connection = socket.socket(fileno=fds[0])
                close = self._relay(link, connection)
        except BaseException as error:
            if connection is not None:
                _tell(connection, pack_outcome("the constructor", None, error), Op.LOST)
        with self._lock:
            del self._clients[link]
            is_last = self._is_ending = not self._clients
        try:
            failure = self._close_service(link, close) if is_last else None
            if connection is not None and close is not None:
                _tell(connection, pack_outcome("close", None, failure), Op.OUTCOME, close.serial)
        finally:
            if is_last:  # Its client waits for the link to close, and so for this process to end.
                link.stream.detach()
                os.eventfd_write(self._has_ended, 1)
            else:
                link.stop()
                if connection is not None:
                    connection.shutdown(socket.SHUT_RDWR)  # Its answers may be stuck there.

    def _relay(self, link: BrokerLink, connection: socket.socket) -> Packet | None:
        """Until the client has gone, or asks to close, which is returned."""
        if (setup := receive_payload(connection)) is None:
            return None
        relay = Relay(self._find_or_build(setup.load()), connection)
        receiver, poller = Receiver(connection), select.poll()
        poller.register(connection, select.POLLIN)
        try:
            while True:
                if not poller.poll(TICK * 1000):
                    if not _is_alive(link):
                        return None
                elif (packet := receiver.receive()) is None or packet.op == Op.CLOSE:
                    return packet
                else:
                    relay.take(packet)
                    del packet  # Its descriptors.
        finally:
            relay.leave()

    def _find_or_build(self, setup: Setup) -> SharedEntry:
        """If one client's build fails, the next tries its own."""
        with self._building:
            if self._entry is None:
                forward_logs(self._forward_log, setup.logs)
            elif not self._entry.is_closed:
                return self._entry
            else:
                self._entry.kill().exception()
            entry = self._entry = _start(setup)
            while not entry.ready._wait(TICK):
                if not any(map(_is_alive, self._clients.copy())):
                    entry.kill()
            entry.ready.result()
            return entry

    def _forward_log(self, record: Payload) -> None:
        """To the oldest client, so that each record is handled once."""
        if self._entry is None or not (relays := list(self._entry.relays)):
            raise ConnectionError
        relays[0].notify(Op.LOG, record)

    def _close_service(self, link: BrokerLink, close: Packet | None) -> BaseException | None:
        if (entry := self._entry) is None:
            return None
        entry.closes_at_exit = close is None or Payload.of(close.payload().load()[-1][0][1]).load()
        entry.close_unasked()
        while not entry.closed._wait(TICK) and _is_alive(link):
            pass
        entry.close_within(DEFAULT_TIMEOUT, "its last client has gone")
        return entry.closed.exception(0) if entry.closed._done() else None


def _start(setup: Setup) -> SharedEntry:
    """Its children start as the client's own would have."""
    sharing = setup.sharing
    assert sharing is not None
    template = make_template(*sharing.template)
    template.environment, template.modules = sharing.environment, sharing.modules
    stand_in = ServiceCopy(type(sharing.class_name, (), {}), ())
    options = {"owned": True, "starter": template.starter(), "setup": setup, **sharing.options}
    return SharedEntry(stand_in, setup.device, (), **options)


def _is_alive(link: BrokerLink) -> bool:
    """A fork of a client that has died may hold its sockets open. One in a container has no id."""
    return not link.has_ended() and (not link.pid or _family.is_alive(link.pid))


def _tell(connection: socket.socket, payload: Payload, op: int, serial: int = 0) -> None:
    with contextlib.suppress(OSError):
        send_payload(connection, payload, op, serial, (-1, -1, 0, 0), may_block=False)
