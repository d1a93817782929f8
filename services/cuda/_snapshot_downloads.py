"""Bringing a snapshot to the host, for a process that cannot map it.

That takes a context on the snapshot's card, which costs the card hundreds of megabytes that it may
not have. So the reader asks the snapshot's maker, who has one. If the maker has gone, a short-lived
child makes one.
"""

from __future__ import annotations

import array
import contextlib
import os
import socket
import threading
import time
import weakref
from typing import Any

from gpuactors._background import credentials

from ...actors import Error
from ...actors.wire import Descriptor
from ..backend._shared_memory import HostMapping, create_host_memory
from ..backend._subprocess import run_in_child
from ._driver import initialise, new_stream, ok
from ._shared_memory import map_gpu_memory

_DONE = b"done"
# A maker may be stopped. A child must first start the driver.
_MAKER_PATIENCE, _CHILD_PATIENCE = 10, 120
_SLOWEST_BYTES_A_SECOND = 100e6

_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_listeners() -> None:
    """In a fork, which would otherwise keep readers waiting once the maker had gone."""
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)


class SnapshotServer:
    """A thread that downloads snapshots of one card, for this user's processes on this machine.

    It bypasses the device's mailbox, where a call may be waiting for the very reader that asks.
    """

    def __init__(self, context: Any, ordinal: int) -> None:
        self.name = f"\0gpuactors {os.urandom(16).hex()}"
        self._context, self._ordinal, self._is_closed = context, ordinal, False
        self._listener = socket.socket(socket.AF_UNIX)
        _listeners.add(self._listener)
        self._listener.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        try:
            self._listener.bind(self.name)
            self._listener.listen()
            threading.Thread(target=self._serve, name="gpuactors-snapshots", daemon=True).start()
        except (OSError, RuntimeError):  # No thread starts at exit. Readers then use a child.
            self._listener.close()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
            waker.setblocking(False)
            waker.connect(self.name)

    def _serve(self) -> None:
        # On any failure the reader hears nothing, and turns to a child.
        with self._listener:
            while not self._is_closed:
                try:
                    reader, _ = self._listener.accept()
                except OSError:  # No descriptor is free just now.
                    time.sleep(0.1)
                    continue
                with reader, contextlib.suppress(OSError, ValueError, Error):
                    self._answer(reader)

    def _answer(self, reader: socket.socket) -> None:
        if credentials(reader)[1] == os.geteuid():
            reader.settimeout(_MAKER_PATIENCE)
            # Not `recv_fds`, whose descriptors a program that is started meanwhile would inherit.
            nbytes, rights, _, _ = reader.recvmsg(32, socket.CMSG_LEN(8), socket.MSG_CMSG_CLOEXEC)
            snapshot, host = [Descriptor(fd) for *_, fds in rights for fd in array.array("i", fds)]
            _copy(self._context, self._ordinal, snapshot, host, int(nbytes))
            reader.sendall(_DONE, socket.MSG_NOSIGNAL)


def download(snapshot: Descriptor, nbytes: int, card: str, maker: str) -> Descriptor:
    """Shared host memory with the snapshot's bytes. `maker` is its `SnapshotServer`'s name."""
    host, _ = create_host_memory(nbytes)
    fds, seconds = (snapshot.fd, host.fd), nbytes / _SLOWEST_BYTES_A_SECOND
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.settimeout(_MAKER_PATIENCE + seconds)
        server.connect(maker)
        if credentials(server)[1] == os.geteuid():
            socket.send_fds(server, [b"%d" % nbytes], fds)
            if server.recv(len(_DONE)) == _DONE:
                return host
    try:
        numbers, timeout = map(str, (*fds, nbytes)), _CHILD_PATIENCE + seconds
        run_in_child(_copy_in_child, *numbers, timeout=timeout, fds=fds, CUDA_VISIBLE_DEVICES=card)
    except ChildProcessError as error:
        raise Error(
            f"the snapshot is on {card}, its maker has gone, and no new process can use that card "
            f"now. Open it there or once there is room, or share a NumPy array instead.\n{error}"
        ) from error
    return host


def _copy_in_child(snapshot: str, host: str, nbytes: str) -> None:
    context = ok(initialise().cuDevicePrimaryCtxRetain(0))
    _copy(context, 0, Descriptor(int(snapshot)), Descriptor(int(host)), int(nbytes))


def _copy(context: Any, ordinal: int, snapshot: Descriptor, host: Descriptor, nbytes: int) -> None:
    source = map_gpu_memory(context, ordinal, snapshot, nbytes)
    target = HostMapping(host, nbytes, writable=True)
    with new_stream(context) as (cu, stream):
        ok(cu.cuMemcpyDtoHAsync(target.address, source.address, nbytes, stream))
        ok(cu.cuStreamSynchronize(stream))
