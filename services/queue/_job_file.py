"""Reading a job file. Each line does what it would do under bash, or the file is refused."""

from __future__ import annotations

import copy
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import webencodings

from ._input import BadInput
from ._line_rules import LineRules, Misread, check_gpus, only_arranges_files
from ._needs import is_needs, needs_in
from ._shell import Incomplete, ShellLine, SimpleCommand, first_syntax_error

_MOST_COMMANDS = 1_000_000
_LONGEST_COMMAND = (128 << 10) - 1  # Linux's limit on one argument of a program, in bytes.
# Joining files with `cat` leaves byte-order marks at the starts of lines.
_NO_COMMAND = re.compile(r"(?:[\s\ufeff]+|\\\n|#.*)*")
_SPLIT_WORD = re.compile(r"\\\n(?<! \\\n)")  # It may be a keyword, or a variable's name.


class Rewritten(BadInput):
    """The file is no longer the one that was read."""


class JobLine(NamedTuple):
    """A command.

    Attributes:
        position: The number of the line on which it begins.
        is_setup: Whether the lines after it wait until it has run.
        needs: Those of its `#ga` comment.
    """

    text: str
    argv: Sequence[str]
    position: int = 0
    is_setup: bool = False
    needs: Mapping[str, Any] = {}


class JobFile:
    """A file whose jobs are to run in `cwd`, with the bash that `path` leads to."""

    def __init__(self, name: str, cwd: str, path: str | None = None) -> None:
        bash = shutil.which("bash", path=path) or shutil.which("bash", path=os.defpath)
        if bash is None:
            raise BadInput("bash was not found, and it runs the jobs. Install it.")
        self.name, self._cwd, self._bash = name, cwd, bash
        self._text, self._count = "", 0  # What has been read.
        self._rules: LineRules | None = None
        self._is_one_job = False
        self.has_more = False  # Whether the last `read` left something for a later one.

    def read(self, data: bytes, *, is_complete: bool = True) -> list[JobLine]:
        """The lines that follow those of earlier calls. A refusal changes nothing.

        Args:
            data: The whole file.
            is_complete: With False, a last line with no end, or a continued one, is left for later.
        """
        text = whole = re.sub(r"\r\n?", "\n", self._decode(data))
        if not is_complete:
            end = text.rfind("\n") + 1
            while text.endswith("\\\n", 0, end):
                end = text.rfind("\n", 0, end - 1) + 1
            text = text[: max(end, len(self._text))]
        rest = text[len(self._text) :]
        extends_line = rest[:1] not in "\n" and self._text[-1:] not in "\n"
        if not text.startswith(self._text):
            raise Rewritten(f"{self.name} has changed, other than at its end.")
        if extends_line:
            raise BadInput(f"{self.name} had no line end, so what was added joined its last line.")
        rules = copy.deepcopy(self._rules) or LineRules(text, self._cwd)
        lines = []
        for line in self._commands(rest, rules):
            lines.append(line)
            if self._count + len(lines) > _MOST_COMMANDS:
                raise BadInput(f"{self.name} has more than {_MOST_COMMANDS:,} commands. Split it.")
        if not lines and not self._count:
            raise BadInput(f"{self.name} has no commands. Write one shell command a line.")
        self._check_syntax(lines)
        self._text, self._count, self._rules = text, self._count + len(lines), rules
        self.has_more = len(whole) > len(text)
        return lines

    def read_one(self, text: str) -> JobLine:
        """A line that stands alone, and so is a job whatever it does."""
        self._is_one_job = True
        first, *others = self.read(text.encode(errors="surrogateescape"))
        if others:
            raise BadInput(f"{self.name} takes one line. Join them with &&, or use --file.")
        return first

    def _commands(self, source: str, rules: LineRules) -> Iterator[JobLine]:
        source += "\n\n"
        position, start, end = self._text.count("\n") + 1, 0, 0
        while True:
            following = _next_command(source, end)
            position += source.count("\n", start, end)
            if source.find("#", end, following) >= 0:
                self._check_comments(source[end:following], position)
            position += source.count("\n", end, following)
            if (start := following) == len(source):
                return
            place = f"line {position} of {self.name}"
            try:
                line, end = self._command(source, start, position, rules)
            except Incomplete as error:
                raise BadInput(
                    f"{place} is not a whole command: {error}. Write each job on "
                    "one line, and begin each line of a comment with #. For a loop, have a script "
                    "echo the commands: bash sweep.sh | gpuactors run -"
                ) from None
            except Misread as error:
                raise BadInput(f"{place} {error}") from None
            except ValueError as error:
                raise BadInput(f"{place} has a wrong #ga comment: {error}.") from None
            except RecursionError:
                raise BadInput(f"{place} is nested too deeply.") from None
            if line is not None:
                yield line

    def _command(
        self, source: str, start: int, position: int, rules: LineRules
    ) -> tuple[JobLine | None, int]:
        """The job that begins there, if it is one, and where it ends."""
        if rules.is_plain(text := source[start : (end := source.index("\n", start))]):
            return JobLine(text.strip(), self._argv(rules.options + text.strip()), position), end
        line = ShellLine(source, start)
        text, end, needs = line.joined(), line.end, needs_in(line.comments)
        if _SPLIT_WORD.search(source, start, end):
            line = ShellLine(f"{text}\n\n")
        is_last = _next_command(source, end) == len(source)
        if not (rules.is_job(line, position, is_last=is_last) or self._is_one_job):
            return None, end
        argv = self._argv(rules.options + line.script().strip())
        return JobLine(text.strip(), argv, position, only_arranges_files(line), needs), end

    def _argv(self, script: str) -> tuple[str, ...]:
        # UTF-8 whatever the locale, with any other bytes as the file had them.
        if len(argument := script.encode(errors="surrogateescape")) > _LONGEST_COMMAND:
            raise Misread(
                f"is longer than {_LONGEST_COMMAND:,} bytes. Put it in a script, and run that."
            )
        return self._bash, "-c", "--", script if script.isascii() else os.fsdecode(argument)

    def _check_comments(self, gap: str, position: int) -> None:
        for number, comment in enumerate(gap.split("\n"), position):
            if is_needs(comment.strip()):
                raise BadInput(
                    f"line {number} of {self.name} has a #ga comment and no command. Put it at "
                    "the end of its job's line."
                )

    def _check_syntax(self, lines: list[JobLine]) -> None:
        try:
            invalid = first_syntax_error(self._bash, [line.argv[-1] for line in lines])
        except OSError as error:
            raise BadInput(f"bash could not check {self.name}: {error}") from error
        if invalid is not None:
            position, words = lines[invalid[0]].position, invalid[1]
            raise BadInput(f"line {position} of {self.name} is not valid in bash: {words}")

    def _decode(self, data: bytes) -> str:
        not_text = (
            f"{self.name} is not text. Save it as UTF-8, or as UTF-16 with a byte-order mark."
        )
        try:
            text: str = webencodings.decode(data, "utf-8", "surrogateescape")[0]
        except UnicodeDecodeError as error:  # UTF-16 that was cut short.
            raise BadInput(not_text) from error
        if "\0" in text:
            raise BadInput(not_text)
        return text


def program_line(argv: Sequence[str]) -> JobLine:
    """A program and its arguments, which no shell reads."""
    text = shlex.join(argv)
    if not argv[0] or re.match(r"\w+=", argv[0]):
        raise BadInput(f"{argv[0]!r} is no program. Put variables before `gpuactors add`.")
    try:
        check_gpus([SimpleCommand(text, text, "own")])
    except Misread as error:
        raise BadInput(f"the command {error}") from None
    return JobLine(text, argv)


def without_comment(command: str) -> str:
    """What `--resume` knows a line by."""
    try:
        comments = ShellLine(f"{command}\n\n").comments if "#" in command else []
    except (Incomplete, RecursionError):  # An earlier release ran such lines.
        return command
    return command.removesuffix(comments[-1]).rstrip() if comments else command


def _next_command(source: str, start: int) -> int:
    gap = _NO_COMMAND.match(source, start)
    return gap.end() if gap else start
