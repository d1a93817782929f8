"""How much memory this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or the lowest limit of a container, Slurm or systemd."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            sizes.append(int(path.read_text()))
    return min(sizes)


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's control group and its ancestors, in cgroups v2 and v1."""
    groups = {"": "/", "memory": "/"}  # By controller. Version 2 names none.
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            controllers, _, group = line.partition(":")[2].partition(":")
            groups.update(dict.fromkeys(controllers.split(","), group))
    for controller, name in ("", "memory.max"), ("memory", "memory.limit_in_bytes"):
        own = PurePosixPath(groups[controller].lstrip("/"))
        # The last is the mount itself, which is where a container finds its own group.
        for folder in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controller / folder / name
