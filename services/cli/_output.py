"""Writing to standard output and error, whose reader may pause or leave."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from typing import TextIO

_PIECE = 64 << 10  # Characters, so that a slow reader can be told from one that has paused.
_PATIENCE = 2.0


class OutputWriter:
    """Writes in order, on a thread of its own, so that `| less` or Ctrl-S holds up nothing else.

    Attributes:
        errors: For each stream that could not be written, why not.
    """

    def __init__(self) -> None:
        self.errors: dict[TextIO, OSError] = {}
        self._pieces: queue.SimpleQueue[tuple[TextIO, str] | None] = queue.SimpleQueue()
        self._written = 0
        self._thread: threading.Thread | None = None

    @property
    def is_behind(self) -> bool:
        return not self._pieces.empty()

    def write(self, stream: TextIO | None, text: str) -> None:
        if stream is None:
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="gpuactors output", daemon=True)
            self._thread.start()
        for start in range(0, len(text), _PIECE):
            self._pieces.put((stream, text[start : start + _PIECE]))

    def finish(self, is_in_a_hurry: Callable[[], bool]) -> bool:
        """Wait until all is written. In a hurry, return False if the reader has paused."""
        if self._thread is not None:
            self._pieces.put(None)
            while self._thread.is_alive():
                written = self._written
                self._thread.join(_PATIENCE)
                if self._thread.is_alive() and written == self._written and is_in_a_hurry():
                    return False
        self._thread = None
        return True

    def _work(self) -> None:
        for stream, text in iter(self._pieces.get, None):
            try:
                encoded = text.encode(stream.encoding, "backslashreplace")
                stream.write(encoded.decode(stream.encoding))
                stream.flush()
            except OSError as error:
                self.errors[stream] = error.with_traceback(None)
                # Python would flush the rest at exit, fail again, and change the exit status.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())
            self._written += 1
