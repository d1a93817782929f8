"""Reading a job file: one shell command a line."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence

import attrs
import webencodings

STANDARD_INPUT = "-"
_MOST_BYTES = 64 << 20
_MOST_COMMANDS = 1_000_000
_LONGEST_COMMAND = (128 << 10) - 1  # Linux's limit on one argument of a program, in bytes.
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_ENDS_IN_BACKGROUND = re.compile(r"""(?<![&\\])&(\s*#[^'"&]*)?$""")
_WARNINGS = {
    r"""\bCUDA_VISIBLE_DEVICES=["']?[0-9]""": (
        "sets CUDA_VISIBLE_DEVICES, so it will not use the GPU that it is given, and may share one "
        "with another job. Leave that out."
    ),
    r"^(?!.*pipefail).*(?<!\|)\|&?\s*tee\b": (
        "pipes into tee, so it will count as succeeded even if its program fails. Leave that out, "
        "since each job has a log, or begin the line with `set -o pipefail;`."
    ),
    r"^(cd|export|conda activate)\s[^;&|]*$": (
        "changes only its own shell, and no other line's. Do that before the run, or join it to "
        "each command with &&."
    ),
}


class BadInput(Exception):
    """Why a run is refused before any job starts. The message is for the user."""


@attrs.frozen
class Command:
    """A job's text. `copy` counts from 1 among the lines that have the same text."""

    text: str
    copy: int
    line: int = attrs.field(default=0, eq=False)

    def as_bytes(self) -> bytes:
        """UTF-8, with any other bytes as the file had them."""
        return self.text.encode(errors="surrogateescape")


def read_commands(path: str) -> list[Command]:
    name = "standard input" if path == STANDARD_INPUT else path
    commands: list[Command] = []
    copies = collections.Counter[str]()
    for line, match in enumerate(_LINE.finditer(_read_text(path, name)), 1):
        # Joining files with `cat` leaves byte-order marks at the starts of lines.
        text = match[1].lstrip("\ufeff").strip()
        if not text or text.startswith("#"):
            continue
        copies[text] += 1
        commands.append(Command(text, copies[text], line))
        if problem := _problem_with(commands[-1]):
            raise BadInput(f"line {line} of {name} {problem}")
        if len(commands) > _MOST_COMMANDS:
            raise BadInput(f"{name} has more than {_MOST_COMMANDS:,} commands. Split it.")
    if not commands:
        raise BadInput(f"{name} has no commands. Write one shell command a line.")
    return commands


def warnings_for(commands: Sequence[Command]) -> Iterator[str]:
    """Of each kind of line that runs, but probably not as its author meant, the first."""
    for pattern, words in _WARNINGS.items():
        search = re.compile(pattern).search
        if line := next((command.line for command in commands if search(command.text)), None):
            yield f"line {line} {words}"


def _read_text(path: str, name: str) -> str:
    try:
        with open(0, "rb", closefd=False) if path == STANDARD_INPUT else open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from error
    if len(data) > _MOST_BYTES:
        raise BadInput(f"{name} is larger than {_MOST_BYTES >> 20} MiB. Split it.")
    not_text = f"{name} is not text. Save it as UTF-8, or as UTF-16 with a byte-order mark."
    try:
        text: str = webencodings.decode(data, "utf-8", "surrogateescape")[0]
    except UnicodeDecodeError as error:  # UTF-16 that was cut short.
        raise BadInput(not_text) from error
    if "\0" in text:
        raise BadInput(not_text)
    return text


def _problem_with(command: Command) -> str | None:
    """What would make the line do something other than its author meant."""
    text = command.text
    if len(command.as_bytes()) > _LONGEST_COMMAND:
        return f"is longer than {_LONGEST_COMMAND:,} bytes. Put it in a script, and run that."
    if (len(text) - len(text.rstrip("\\"))) % 2:
        return "ends in a backslash, but each line is a job of its own. Join it with the next."
    if _ENDS_IN_BACKGROUND.search(text):
        return (
            "ends in &, so its shell would succeed at once and the command would be killed. "
            "Remove the &: the lines already run side by side."
        )
    return None
