"""Packets between a parent and its child.

The socket keeps packets whole, so any thread may send without a lock and an interrupted send
leaves no half. What does not fit in a packet goes in a memfd, which has no name to leave behind.
"""

from __future__ import annotations

import enum
import os
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import NamedTuple

INLINE_BYTES = 32 << 10
# Past this many, parcels wait in ordinary memory: a long queue must not use up the descriptors.
_MOST_OPEN_FILES = 128

_HEADER = struct.Struct("=Bqq")
_SIZE = struct.Struct("=q")
_FD = struct.Struct("=i")
_FD_SPACE = socket.CMSG_SPACE(_FD.size)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
DONT_WAIT = int(socket.MSG_DONTWAIT)

Part = bytes | bytearray | memoryview


class Op(enum.IntEnum):
    # To the child. The packet's `extra` is the request's line in the ledger.
    SETUP = enum.auto()
    BUILD = enum.auto()
    CALL = enum.auto()
    BATCHED = enum.auto()
    EXCLUSIVE = enum.auto()
    FLUSH = enum.auto()
    CLOSE = enum.auto()
    # To the parent. `extra` numbers the run that served the request, which a batch shares.
    RESULT = enum.auto()
    ERROR = enum.auto()
    DROPPED = enum.auto()
    FAULT = enum.auto()


class Descriptor:
    """Closed with its last reference, so never under a thread that is still using it."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: object = os.close) -> None:
        close(self.fd)  # type: ignore[operator]


_open_files: weakref.WeakSet[Descriptor] = weakref.WeakSet()


class Parcel:
    """A copy of a pickle and its out-of-band buffers. It can be sent any number of times."""

    __slots__ = ("_file", "_inline", "_parts")

    def __init__(self, parts: Sequence[Part]) -> None:
        self._inline: Part = b""
        self._file: Descriptor | None = None
        self._parts: list[bytes] = []
        if len(parts) == 1 and len(parts[0]) <= INLINE_BYTES:
            self._inline = parts[0]
        elif len(_open_files) < _MOST_OPEN_FILES:
            self._file = _write_file(parts)
            _open_files.add(self._file)
        else:
            self._parts = [bytes(part) for part in parts]

    def send(self, link: socket.socket, op: int, serial: int, extra: int, flags: int = 0) -> None:
        packet = _HEADER.pack(op, serial, extra) + self._inline
        file = _write_file(self._parts) if self._parts else self._file
        if file is None:
            link.send(packet, flags | _NO_SIGPIPE)
        else:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(file.fd)
            link.sendmsg([packet], [rights], flags | _NO_SIGPIPE)


EMPTY = Parcel([b"N."])  # The pickle of None.


class Packet(NamedTuple):
    op: int
    serial: int
    extra: int
    inline: bytes
    file: Descriptor | None

    def parts(self) -> Sequence[Part]:
        if self.inline:
            return (self.inline,)
        if self.file is None:
            raise OSError("a large message was dropped, as this process has too many open files")
        return _read_file(self.file.fd)


def receive(link: socket.socket, flags: int = 0) -> Packet | None:
    """The next packet, or None when the other end has closed."""
    while True:
        try:
            data, rights, _, _ = link.recvmsg(
                _HEADER.size + INLINE_BYTES, _FD_SPACE, flags | _CLOSE_ON_EXEC
            )
        except ConnectionResetError:
            continue  # Reported once, ahead of what the other end sent before it died.
        if not data:
            return None
        file = Descriptor(*_FD.unpack(rights[0][2])) if rights and rights[0][2] else None
        op, serial, extra = _HEADER.unpack_from(data)
        return Packet(op, serial, extra, data[_HEADER.size :], file)


def _write_file(parts: Sequence[Part]) -> Descriptor:
    file = Descriptor(os.memfd_create("gpuactors parcel"))
    for part in struct.pack(f"={len(parts) + 1}q", len(parts), *map(len, parts)), *parts:
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(file.fd, rest) :]
    return file


def _read_file(fd: int) -> list[bytearray]:
    # Copied, not mapped: a mapping would cost a descriptor for as long as its array lived.
    (count,) = _SIZE.unpack(os.pread(fd, _SIZE.size, 0))
    table = os.pread(fd, count * _SIZE.size, _SIZE.size)
    parts = [bytearray(size) for (size,) in _SIZE.iter_unpack(table)]
    offset = _SIZE.size + len(table)
    for part in parts:
        rest = memoryview(part)
        while rest:
            if not (read := os.preadv(fd, [rest], offset)):
                raise EOFError("a large message was cut short")
            rest, offset = rest[read:], offset + read
    return parts
