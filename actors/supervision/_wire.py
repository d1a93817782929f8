"""Packets between a parent and its child.

The socket keeps packets whole, so any thread may send without a lock and an interrupted send
leaves no half. What does not fit in a packet goes in a memfd, which has no name to leave behind.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

INLINE_BYTES = 32 << 10
# A payload holds a descriptor while it waits, and a mapping while its arrays live. Past this many
# of either, the data is copied to ordinary memory, so that descriptors never run out.
_MOST_OPEN_FILES = 64
_SMALLEST_MAPPING = 1 << 20
_ALIGNMENT = 64
_MFD_CLOEXEC = 1

_HEADER = struct.Struct("=Bqq")
PACKET_BYTES = _HEADER.size + INLINE_BYTES
_SIZE = struct.Struct("=q")
_FD = struct.Struct("=i")
_FD_SPACE = socket.CMSG_SPACE(_FD.size)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
DONT_WAIT = int(socket.MSG_DONTWAIT)

Part = bytes | bytearray | memoryview


class Op:
    """What a packet is. Plain numbers, since an enum is slow to look up."""

    # To the child. The packet's `extra` is the request's row in the status table.
    SETUP = 1
    BUILD = 2
    CALL = 3
    DIRECT = 4  # A call whose sender waits on the direct socket.
    BATCHED = 5
    EXCLUSIVE = 6
    FLUSH = 7
    CLOSE = 8
    FORGET = 14  # The parent no longer has these classes.
    STEPS = 17  # Advance a generator.
    STOP = 18  # Close one.
    # To the parent. `extra` counts the service's calls so far, so a batch's answers share it.
    RESULT = 9
    ERROR = 10
    DROPPED = 11
    FAULT = 12
    ELSEWHERE = 13  # On the direct socket: the answer went to the monitor.
    CLOSING = 15  # The service has been closed from inside the child.
    SHORTAGE = 16  # The build failed for lack of something. `extra` is 1 if that is threads.
    ITEM = 19  # One of a request's steps has yielded, and the request goes on.
    KEPT = 20  # The call returned a generator, which stays in the child.


class Gone:
    """The answer to STEPS, as a class, when this child does not have the generator."""


class Descriptor:
    """Closed with its last reference, so never under a thread that is still using it."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: object = os.close) -> None:
        close(self.fd)  # type: ignore[operator]


class SocketPair:
    """The parent's end and the child's. Like a Descriptor, they close with the last reference."""

    def __init__(self) -> None:
        self._ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket, self.far_end = self._ends
        for end in self._ends:
            end.setblocking(True)  # Whatever socket.setdefaulttimeout says.

    def __del__(self) -> None:
        for end in getattr(self, "_ends", ()):
            end.close()


def shared_file(purpose: str) -> Descriptor:
    """An empty file in memory, which lasts only while some process has it open."""
    name = f"gpuactors {purpose}"
    if hasattr(os, "memfd_create"):
        return Descriptor(os.memfd_create(name))
    import ctypes  # A Python built for an old C library, as conda's is, has no wrapper.

    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return Descriptor(fd)


_open_files: weakref.WeakSet[Descriptor] = weakref.WeakSet()
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Payload:
    """A copy of a pickle and its out-of-band buffers. It can be sent any number of times."""

    __slots__ = ("_file", "_inline", "_parts", "classes")

    def __init__(self, parts: Sequence[Part], classes: Collection[type] = ()) -> None:
        self.classes = classes  # Kept alive, so that the answer may only name them.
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

    @property
    def is_inline(self) -> bool:
        return bool(self._inline)

    def send(
        self, connection: socket.socket, op: int, serial: int, extra: int, flags: int = 0
    ) -> None:
        packet = _HEADER.pack(op, serial, extra) + self._inline
        file = _write_file(self._parts) if self._parts else self._file
        if file is None:
            connection.send(packet, flags | _NO_SIGPIPE)
        else:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(file.fd)
            connection.sendmsg([packet], [rights], flags | _NO_SIGPIPE)


EMPTY = Payload([b"N."])  # The pickle of None.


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


def receive(connection: socket.socket, flags: int = 0) -> Packet | None:
    """The next packet, or None when the other end has closed."""
    while True:
        try:
            data, rights, _, _ = connection.recvmsg(PACKET_BYTES, _FD_SPACE, flags | _CLOSE_ON_EXEC)
        except ConnectionResetError:
            continue  # Reported once, ahead of what the other end sent before it died.
        if not data:
            return None
        file = Descriptor(*_FD.unpack(rights[0][2])) if rights and rights[0][2] else None
        return parse(data, file)


def parse(data: bytes, file: Descriptor | None = None) -> Packet:
    op, serial, extra = _HEADER.unpack_from(data)
    return Packet(op, serial, extra, data[_HEADER.size :], file)


def _write_file(parts: Sequence[Part]) -> Descriptor:
    """A table of sizes, then each part."""
    file = shared_file("payload")
    offset = 0
    for part in struct.pack(f"={len(parts) + 1}q", len(parts), *map(len, parts)), *parts:
        rest = memoryview(part)
        while rest:
            written = os.pwrite(file.fd, rest, offset)
            rest, offset = rest[written:], offset + written
        offset = _aligned(offset)
    return file


def _read_file(fd: int) -> list[memoryview]:
    size = os.fstat(fd).st_size
    if size >= _SMALLEST_MAPPING and len(_mappings) < _MOST_OPEN_FILES:
        mapping = mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
        _mappings.add(mapping)
        whole = memoryview(mapping)
    else:
        rest = whole = memoryview(bytearray(size))
        while rest:
            rest = rest[os.preadv(fd, [rest], size - len(rest)) :]
    (count,) = _SIZE.unpack_from(whole)
    parts, end = [], (count + 1) * _SIZE.size
    for length in struct.unpack_from(f"={count}q", whole, _SIZE.size):
        start = _aligned(end)
        parts.append(whole[start : (end := start + length)])
    return parts


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
