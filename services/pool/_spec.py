"""A job as plain data: what to run, with which needs and limits, and in what surroundings.

Nothing here refers to a pool, a thread or a Call, so a spec can be stored or sent.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from ...actors.lowlevel import CallOptions
from ...actors.processes import Environment as Environment

PathName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_LONGEST_NAME = 80
_ORDER = "CUDA_DEVICE_ORDER"
_SET_BY_POOL = "CUDA_VISIBLE_DEVICES", "GPUACTORS_DEVICE", "GPUACTORS_GPU_NAMES"


@attrs.frozen(kw_only=True)
class JobOptions(CallOptions):
    """What `Pool.options` sets.

    Attributes:
        device: A key of the pool's report.
        gpus: With a number, a function has ranks and gives a list.
        retries: None for the pool's.
    """

    device: str | None = None
    memory: int = 0
    gpus: int | None = None
    retries: int | None = None
    grace: float = 30.0


@attrs.frozen(kw_only=True)
class Program:
    """What `Pool.command` runs. `variables` change the environment's, and None removes one."""

    name: str
    argv: tuple[str, ...]
    log: str | None  # An absolute path.
    variables: Mapping[str, str | None]


@attrs.frozen(kw_only=True)
class JobSpec:
    """A job that runs in processes of its own.

    Attributes:
        number: Names it in events, and is its GPUACTORS_JOB.
        work: A program, or the copy of a function and its arguments.
    """

    name: str
    number: int
    work: Any
    options: JobOptions
    environment: Environment


@attrs.define(kw_only=True)
class Keeping:
    """What a program that outlives the pool's process shares with whoever stores it.

    The pool never stops such a program of its own accord, but at its run limit.

    Attributes:
        folder: A private one, for the records of its attempts.
        limits: See `StartRequest`.
        tag: Names the attempt. Set it before each, and store it to adopt that attempt later.
        is_under_way: Whether the attempt has begun already, and is to be adopted.
        seconds: How long the attempt ran before the time `since`.
        on_refusal: Is told why it cannot be suspended, and must take back that wish.
        is_suspended: Whether it is as it leaves the pool; or as it comes, and is not to resume.
        suspended_bytes: If it ever was, the memory that it needed to resume.
        ended: When an adopted attempt ended, if that was before its adoption.
        lacked_room: Whether a full disk kept it from starting.
        obstacle: Why it has not resumed, though its turn has come.
    """

    folder: str
    umask: int
    limits: dict[str, Any] | None = None
    tag: int = 0
    cards: Sequence[str] = ()
    is_under_way: bool = False
    seconds: float = 0.0
    since: float = 0.0
    wish: Literal["suspend", "cancel"] | None = None
    on_refusal: Callable[[str], object] = str
    is_suspended: bool = False
    suspended_bytes: int | None = None
    ended: float | None = None
    lacked_room: bool = False
    obstacle: str = ""

    @property
    def record(self) -> str:
        return f"{self.folder}/{self.tag}"


@attrs.frozen(kw_only=True)
class JobRelay:
    """What a job needs whose pool is on another machine. Nothing that it sends is loaded here.

    Attributes:
        outputs: Descriptors for its stdout and stderr, or one for both.
        log_settings: That pool's process's.
        on_record: Takes the payload of each log record.
    """

    outputs: Sequence[int]
    log_settings: object
    on_record: Callable[[Any], object]


class RelayedFailure(Exception):
    """A relayed function's failure. Its argument is the packed outcome."""


_latest = Environment({}, "", ())


def current_environment(folder: Any = None, *, is_here: bool = True) -> Environment:
    """This process's, or with another folder. Jobs share what has not changed between them."""
    global _latest
    if folder is None:
        folder = os.getcwd()
    elif not os.path.isdir(folder := _absolute("cwd", folder)) and is_here:
        raise NotADirectoryError(f"cwd is {folder}, which is not a folder")
    latest, now = _latest, Environment.current(folder)
    if now.variables == latest.variables:
        now = now._replace(variables=latest.variables)
    if now != latest:
        latest = _latest = now
    return latest


def checked_program(argv: Any, log: Any, env: Any) -> Program:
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
    if variables.get(_ORDER) not in (None, os.environ.get(_ORDER), "PCI_BUS_ID"):
        raise ValueError(f"env has {_ORDER}, which the pool sets to PCI_BUS_ID. Leave it out.")
    if log is not None:
        if os.path.isdir(log := _absolute("log", log)):
            raise IsADirectoryError(f"log is {log}, which is a folder. Name a file in it.")
        if not os.path.isdir(folder := os.path.dirname(log)):
            raise FileNotFoundError(f"there is no folder {folder} for the log. Make it first.")
    if len(title := shlex.join(words)) > _LONGEST_NAME:
        title = title[: _LONGEST_NAME - 3] + "..."
    return Program(name=title, argv=tuple(words), log=log, variables=variables)


def _absolute(what: str, value: Any) -> str:
    path = _text(what, value)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} is a string or a path, not {value!r}")
    if b"\0" in (encoded := os.fsencode(value)):
        raise ValueError(f"{what} has a NUL character, which no program can be given: {value!r}")
    return os.fsdecode(encoded)  # A plain `str`, whatever subclass came.
