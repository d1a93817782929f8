"""Which lines of a shell script keep their meaning when each runs in a shell of its own."""

from __future__ import annotations

import os
import re

from ._shell import ShellLine, SimpleCommand

_CHANGES_STATE = re.compile(
    r"$|\(\(|exec *(?:\d*[<>&]|$)|eval +\"?(?:\$\(|`)|: .*\$\{\w+:?=|(?:builtin +|command +|\\)?(?:"
    r"cd|pushd|popd|source|\.|export|unset|declare|typeset|readonly|let|read|mapfile|readarray|for"
    r"|set|shopt|shift|alias|unalias|function|trap|ulimit|umask|module|ml|workon|deactivate"
    r"|(?:\S*/)?(?:conda|mamba|micromamba|pyenv|spack env) +(?:de)?activate|spack +load"
    r")(?![^ \t<>])"
)
_ARRANGES_FILES = re.compile(r"(?:mkdir|rm|cp|mv|ln|chmod|test|\[\[?) ")
_PLAIN = re.compile(
    rf"(?!{_CHANGES_STATE.pattern}|{_ARRANGES_FILES.pattern}|(?:wait|exit|return|time|coproc|if"
    r"|then|elif|else|fi|case|esac|select|while|until|in|do|done)\b)"
    r"[\w./][\w./-]*(?: [\w ./=:,+@%-]*)?"
)
_ENDS_SHELL = re.compile(r"(?:exit|return)(?: |$)")
_COMPLAINS = re.compile(r"(?:echo|printf|true|false|:)(?: |$)")  # As after `cd data ||`.
_SETS_NAMES = re.compile(r"$|\(\(|(?:export|declare|typeset|readonly|let|read|unset|for) ")
_NAME_SET = re.compile(r"(?<![^\s(])[A-Za-z_]\w*(?=[\s=+\[]|$)")
_SET_OPTIONS = re.compile(r"set(?:\s+[-+][A-Za-z]+(?:(?<=o)\s+[a-z]+)?)+")
_SET_OPTION = re.compile(r"([-+])([A-Za-z]+)(?:(?<=o)\s+([a-z]+))?")
# These change what a line does.
_KEPT_OPTIONS = {"e": "errexit", "u": "nounset", "f": "noglob", "C": "noclobber"}
_SHEBANG_OPTIONS = re.compile(r"#!.*sh +(-[A-Za-z]+)")
_CHANGES_FOLDER = re.compile(r"(?:cd|pushd|popd)(?: +(.*))?")
_WORD = re.compile(r"[\w./-]+")
_GPU_VARIABLE = "(?:CUDA_VISIBLE_DEVICES|GPUACTORS_DEVICE)"
# It may keep its own GPUs or some of them, or do without.
_CHOOSES_GPU = re.compile(
    rf"(?<![\w{{.]){_GPU_VARIABLE}="
    rf"""(?!(?:\S*|"?\$\([^)]*)\$\{{?{_GPU_VARIABLE}|["']*(?:-1["']*)?(?:\s|$))"""
    r"|(?:unset|-u) +(?:\w+ +)*CUDA_VISIBLE_DEVICES\b"
)
_RUNS_ITS_STRINGS = re.compile(r"(?<![^\s/])(?:(?:ba|da|z)?sh +-\w*c|eval|env|export) ")
_STRING = re.compile(r"""(?<=\s)(?:'[^']*'|"[^"]*")""")


class Misread(Exception):
    """The line would not do what its author meant. The text follows "line 3 of jobs.txt"."""


class LineRules:
    """Judges a file's lines, in order.

    Attributes:
        options: What the shebang and the `set` lines so far put ahead of each job's script.
    """

    def __init__(self, source: str, cwd: str) -> None:
        self.options, self._cwd = "", cwd
        self._flags: set[str] = set()
        self._set_on: dict[str, int] = {}  # The last line that set each variable.
        self._last_cd: tuple[int, str] | None = None  # The line, and the folder that it ended in.
        if shebang := _SHEBANG_OPTIONS.match(source):
            self._take_options(shebang[1])

    def is_plain(self, text: str) -> bool:
        """Whether it is only a program and its arguments, so that no rule needs a closer look."""
        return bool(_PLAIN.fullmatch(text)) and "_DEVICE" not in text and self._last_cd is None

    def is_job(self, line: ShellLine, position: int, *, is_last: bool) -> bool:
        """False for a line to pass over. Raises Misread."""
        commands = [command for command in line.commands if command.scope != "inner"]
        first = commands[0].words if commands else ""
        if commands and all(_SET_OPTIONS.fullmatch(command.words) for command in commands):
            self._take_options(" ".join(command.words for command in commands))
            return False
        if is_last and len(commands) == 1 and first in ("wait", "exit", "exit 0"):
            return False
        _check_order(line, first, is_alone=len(commands) == 1, is_last=is_last)
        check_gpus(line.commands)
        if _only_changes_state(commands):
            raise Misread(
                "only changes the state of its own shell, which no other line shares. Do that "
                "before the run, exporting any variables, or join it to each command that needs "
                "it, as in: cd data && python train.py"
            )
        self._check_variables(line, position)
        self._check_folder(commands, position)
        return True

    def _take_options(self, words: str) -> None:
        for sign, letters, name in _SET_OPTION.findall(words):
            flags = {
                flag for flag, long in _KEPT_OPTIONS.items() if flag in letters or long == name
            }
            self._flags = self._flags | flags if sign == "-" else self._flags - flags
        self.options = f"set -{''.join(sorted(self._flags))}; " if self._flags else ""

    def _check_variables(self, line: ShellLine, position: int) -> None:
        setters = [command for command in line.commands if _SETS_NAMES.match(command.words)]
        own = {name: one.scope for one in setters for name in _NAME_SET.findall(one.text)}
        for name, commands_before in line.variables.items():
            if name in self._set_on and name not in own:
                raise Misread(
                    f"uses ${name}, which line {self._set_on[name]} sets in a shell of its own. "
                    "Set it on each line that uses it, or export it before the run."
                )
            if name in ("?", "!", "PIPESTATUS") and not commands_before:
                raise Misread(
                    f"uses ${name} of the line before, which has a shell of its own. Join the two."
                )
            if name in ("0", "BASH_SOURCE") or (name.isdigit() and not _has_arguments(line)):
                raise Misread(
                    f"uses ${name}, but a job is no script and has no arguments. Write the value "
                    "out, or use a variable that you export before the run."
                )
        self._set_on.update({name: position for name, scope in own.items() if scope == "own"})

    def _check_folder(self, commands: list[SimpleCommand], position: int) -> None:
        """After `cd v2 && a`, a script's `python train.py` would run v2/train.py."""
        moves = [(one, cd[1]) for one in commands if (cd := _CHANGES_FOLDER.fullmatch(one.words))]
        if kept := [folder or "-" for command, folder in moves if command.scope == "own"]:
            folder = os.path.join(*(os.path.expanduser(one.strip("'\"")) for one in kept))
            path = os.path.join(self._cwd, folder)
            has_left = os.path.isdir(path) and not os.path.samefile(path, self._cwd)
            self._last_cd = (position, folder) if has_left else None
        elif self._last_cd is not None and not moves:
            earlier, folder = self._last_cd
            for word in _WORD.findall(" ".join(command.words for command in commands)):
                path = os.path.join(self._cwd, folder, word)
                if not os.path.isabs(word) and os.path.isfile(path):
                    raise Misread(
                        f"names {word}, which is in {folder}, but the `cd` of line {earlier} holds "
                        f"only for that line. Begin this one with `cd {folder} &&` too. If it is "
                        f"to run here, put line {earlier} in parentheses."
                    )


def check_gpus(commands: list[SimpleCommand]) -> None:
    if any(map(_chooses_gpu, commands)):
        raise Misread(
            "chooses its own GPU, which another job may have. Leave out CUDA_VISIBLE_DEVICES: "
            "each job sees only the GPUs that it is given. --device and --gpus choose those."
        )


def only_arranges_files(line: ShellLine) -> bool:
    """As `mkdir -p logs` does, for the lines after it."""
    words = [command.words for command in line.commands if command.scope != "inner"]
    return all(map(_ARRANGES_FILES.match, words))


def _check_order(line: ShellLine, first: str, *, is_alone: bool, is_last: bool) -> None:
    """Refuse what makes sense only as part of the lines around it."""
    if line.last_separator == "&":
        raise Misread(
            "ends in &. Remove it, and any nohup or wait: the lines already run side by side. To "
            "log out meanwhile, put nohup before `gpuactors run`."
        )
    if first == "wait" or first.startswith("wait "):
        raise Misread(
            "waits for earlier lines, but all run side by side. Remove it, or else end a line "
            "with `#ga name=first`, and those that need it with `#ga after=first`."
        )
    if is_alone and not is_last and _ENDS_SHELL.match(first):
        raise Misread("would end a script, but not a run. Remove it, or the lines after it.")
    if first.startswith("--") or any(_ends_in_backslash(one.words) for one in line.commands[-1:]):
        raise Misread(
            "is a piece of a command. To continue a line, end it with a backslash, with no space "
            "or comment after that."
        )


def _only_changes_state(commands: list[SimpleCommand]) -> bool:
    """Whether it changes its shell's state, and then runs nothing that could depend on that."""
    changed = is_in_loop = False  # A loop's body is its work, also after `||`.
    for _, words, scope, is_fallback in commands:
        if _CHANGES_STATE.match(words):
            changed, is_in_loop = changed or scope == "own", words.startswith("for ")
        elif changed and not (
            _ENDS_SHELL.match(words) or (is_fallback and not is_in_loop and _COMPLAINS.match(words))
        ):
            return False
    return changed and not any("$?" in command.text for command in commands[1:])


def _chooses_gpu(command: SimpleCommand) -> bool:
    text = command.text
    if "_DEVICE" not in text:
        return False
    if command.words.startswith(("echo ", "printf ", "grep ")):
        text = text.rstrip().removesuffix(command.words)
    if not _RUNS_ITS_STRINGS.search(text):
        text = _STRING.sub("", text)
    return bool(_CHOOSES_GPU.search(text))


def _ends_in_backslash(words: str) -> bool:
    return (len(words) - len(words.rstrip("\\"))) % 2 == 1


def _has_arguments(line: ShellLine) -> bool:
    return any(command.words.startswith(("function", "set ")) for command in line.commands)
