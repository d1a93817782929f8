"""Writing to a terminal or a pipe."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TextIO

_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """One line with no control codes, so that a job's text cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.expandtabs())


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = 0  # One long command would otherwise cost its length on every row.
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def write(stream: TextIO | None, text: str) -> OSError | None:
    """Write at once, or say why not. A closed pipe or a full disk must not end the jobs."""
    if stream is None:
        return None
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError as error:
        # Python would flush the rest at exit, fail again, and change the exit status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None
