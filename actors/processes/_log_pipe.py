"""In the template: a pipe between a program and its log. It may import only the standard library.

A program that had the file itself would empty it by opening /dev/stdout or /dev/stderr.
"""

from __future__ import annotations

import os
from collections.abc import Callable

_CHUNK_BYTES = 64 << 10
_MOST_CHUNKS = 16  # All that a pipe can be made to hold.


class LogPipe:
    """It copies the log's descriptor. The caller closes `sink`, which is for the program.

    Args:
        on_loss: Told why, the first time that output cannot be written. The program runs on.
    """

    def __init__(self, log: int, on_loss: Callable[[str], None]) -> None:
        self._log, self._on_loss, self._has_lost = os.dup(log), on_loss, False
        try:
            self.source, self.sink = os.pipe()
        except OSError:
            os.close(self._log)
            raise
        os.set_blocking(self.source, False)

    def flush(self) -> bool:
        """Log what has been written so far. False once no process can write more."""
        for _ in range(_MOST_CHUNKS):
            try:
                data = os.read(self.source, _CHUNK_BYTES)
            except BlockingIOError:
                break
            if not data:
                return False
            try:
                while data:
                    data = data[os.write(self._log, data) :]
            except OSError as error:
                if not self._has_lost:
                    self._has_lost = True
                    self._on_loss(str(error))
        return True

    def close(self) -> None:
        os.close(self.source)
        os.close(self._log)
