"""A program to run as a job, and the checks of what `Pool.command` is given."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

PathName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_LONGEST_NAME = 80
_SET_BY_POOL = "CUDA_VISIBLE_DEVICES", "GPUACTORS_DEVICE"


@attrs.frozen(kw_only=True)
class Command:
    """Its paths are absolute. `JobControl.command` describes the hooks."""

    argv: list[str]
    log: str | None
    variables: dict[str, str | None]
    folder: str | None
    on_start: Callable[[tuple[str, ...], int], object] | None = None
    on_end: Callable[[BaseException | None], object] | None = None

    @property
    def name(self) -> str:
        text = shlex.join(self.argv)
        return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def checked_command(argv: Any, log: Any, env: Any, cwd: Any) -> Command:
    if isinstance(argv, str | bytes | Mapping) or not isinstance(argv, Iterable):
        raise TypeError(
            f'argv is a list, such as ["python", "train.py"], not {argv!r}. No shell splits it: '
            'use shlex.split, or ["sh", "-c", text].'
        )
    words = [_text("an item of argv", word) for word in argv]
    if not words or not words[0]:
        raise ValueError("argv must start with the program to run")
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env is a dict of variables to add, not {env!r}")
    variables: dict[str, str | None] = {}
    for key, value in (env or {}).items():
        if not (name := _text("a name in env", key)) or "=" in name:
            raise ValueError(f"env has {key!r}, which cannot be the name of a variable")
        variables[name] = None if value is None else _text(f"env[{name!r}]", value)
    for name in _SET_BY_POOL:  # A copy of this process's environment may have them.
        if variables.get(name) not in (None, os.environ.get(name)):
            raise ValueError(f"env has {name}, which the pool sets. Use options(device=...).")
    if cwd is not None and not os.path.isdir(cwd := _absolute("cwd", cwd)):
        raise NotADirectoryError(f"cwd is {cwd}, which is not a folder")
    if log is not None:
        if os.path.isdir(log := _absolute("log", log)):
            raise IsADirectoryError(f"log is {log}, which is a folder. Name a file in it.")
        if not os.path.isdir(folder := os.path.dirname(log)):
            raise FileNotFoundError(f"there is no folder {folder} for the log. Make it first.")
    return Command(argv=words, log=log, variables=variables, folder=cwd)


def _absolute(what: str, value: Any) -> str:
    path = _text(what, value)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} is a string or a path, not {value!r}")
    if b"\0" in (encoded := os.fsencode(value)):
        raise ValueError(f"{what} has a NUL character, which no program can be given: {value!r}")
    return os.fsdecode(encoded)  # A plain `str`, whatever subclass came.
