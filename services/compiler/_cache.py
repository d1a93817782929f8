"""The disk cache of compiled images.

An entry is one file, put in place by a rename: a checksum, then a pickle of its headers' records
and the image. Any trouble with the cache costs a compile and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import os
import pickle
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from . import _signature
from ._headers import read_header
from ._signature import Image

MAX_BYTES = 512 << 20
MAX_ENTRIES = 4096
# A file this fresh can change again without its timestamps showing it.
_SETTLE_NS = 2_000_000_000
_CHECKSUM_BYTES = 32
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(image|[0-9a-f]{16}\.part)")

Built = tuple[Image, Iterable[Path] | None]

_building: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_building.clear)


def cache_dir() -> Path | None:
    """Where entries are kept, or None if the user has no home to keep them in."""
    if chosen := os.environ.get("GPUACTORS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "gpuactors")
    return None


def cached(key: Sequence[str], build: Callable[[], Built]) -> Image:
    """The image stored under `key` if its headers are unchanged, else a newly built one.

    `key` holds the text, the options, the folders and the compiler's identity. `build` also returns
    the headers it read, and may add paths with no file: one appearing there is a change too.
    With None for those, nothing is stored. Threads that want the same key share one build.
    """
    folder = cache_dir()
    if folder is None:
        return build()[0]
    # An image depends on the code that described it.
    digest = hashlib.sha256(
        json.dumps([fingerprint(Path(__file__).parent), *key]).encode()
    ).hexdigest()
    entry = folder / f"{digest}.image"
    if image := _load(entry):
        return image
    with _building.setdefault(digest, threading.RLock()):
        if image := _load(entry):
            return image
        started = time.time_ns()
        image, headers = build()
        if headers is not None:
            with contextlib.suppress(OSError, RecursionError):
                _store(entry, image, headers, started)
                _trim(folder)
        return image


@functools.cache
def fingerprint(package: Path) -> str:
    """A part of a key that changes when any of a package's modules or headers changes or moves."""
    files = sorted([*package.rglob("*.py"), *package.glob("include/**/*")])
    contents = [(str(path.relative_to(package)), _content(path)) for path in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


def _content(path: Path) -> str | None:
    data = read_header(path)
    return None if data is None else hashlib.sha256(data).hexdigest()


def _stamp(path: str | Path) -> list[int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


class _ImageUnpickler(pickle.Unpickler):
    """Makes only the parts of an image, so that an entry can run no Python."""

    def find_class(self, module: str, name: str) -> Any:
        if getattr(found := vars(_signature).get(name), "__module__", None) != _signature.__name__:
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an image")
        return found


def _load(entry: Path) -> Image | None:
    try:
        data = entry.read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM_BYTES:]
    if _checksum(entry, body) != data[:_CHECKSUM_BYTES]:
        return None
    stored: tuple[list[Any], Image] = _ImageUnpickler(io.BytesIO(body)).load()
    headers, image = stored
    for path, content, stamp in headers:
        if (stamp is None or stamp != _stamp(path)) and content != _content(Path(path)):
            return None
    with contextlib.suppress(OSError):
        os.utime(entry)  # The least recently used go first.
    return image


def _store(entry: Path, image: Image, headers: Iterable[Path], started: int) -> None:
    records = []
    for path in dict.fromkeys(Path(header).absolute() for header in headers):
        content, stamp = _content(path), _stamp(path)
        if content and stamp and started <= stamp[0] <= time.time_ns():
            return  # Saved during the build: the compiler may have read either version.
        settled = stamp is not None and stamp[0] < started - _SETTLE_NS
        records.append((str(path), content, stamp if settled else None))
    body = pickle.dumps((records, image))
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    part = entry.with_suffix(f".{os.urandom(8).hex()}.part")
    try:
        part.write_bytes(_checksum(entry, body) + body)
        part.replace(entry)
    finally:
        part.unlink(missing_ok=True)


def _checksum(entry: Path, body: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + body).digest()


def _trim(folder: Path) -> None:
    """Delete the oldest entries beyond the limits. The folder may hold other people's files."""
    files = []
    for name in filter(_OUR_FILE.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(folder / name)
            files.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for count, (_, size, name) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            (folder / name).unlink(missing_ok=True)
