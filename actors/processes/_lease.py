"""A time at which a template kills its children, even if their parent is stopped or stuck."""

from __future__ import annotations

import math
import os
import struct
import time

from ..wire import shared_file


class Lease:
    """One thread renews it. Times are `time.monotonic`'s.

    Attributes:
        path: The file that has the time. A template opens it once, with its first child.
    """

    def __init__(self, until: float) -> None:
        self._file = shared_file("lease")
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fd}"
        self._write(until)

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= self._until

    def renew(self, until: float) -> None:
        """One that has run out stays so, since its children may be dead already."""
        if until > self._until and not self.has_run_out:
            self._write(until)

    def close(self) -> None:
        """Once its template has gone."""
        self._write(-math.inf)
        del self._file

    def _write(self, until: float) -> None:
        self._until = until
        os.pwrite(self._file.fd, struct.pack("d", until), 0)
