"""In the template: starting a program. It may import only the standard library."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import resource
from collections.abc import Mapping, Sequence
from typing import Any

from . import _family

_PLAIN_WORDS = re.compile(r"[\w./+-]+(?: +[\w./+=:,@%-]+)*", re.ASCII)
# bash's keywords and builtins, but for those that the pattern above cannot match.
_BASH_WORDS = frozenset(
    """. alias bg bind break builtin caller case cd command compgen complete compopt continue coproc
    declare dirs disown do done elif else enable esac eval exec exit export fc fg fi for function
    getopts hash help history if in jobs kill let local logout mapfile popd printf pushd pwd read
    readarray readonly return select set shift shopt source suspend test then time times trap type
    typeset ulimit umask unalias unset until wait while""".split()  # noqa: SIM905
)
_ALIKE_WITHOUT_OPTIONS = "echo", "true", "false"  # Builtins, as their programs are.
_SCRIPT_FAULTS = {
    errno.ENOENT: "The interpreter on its #! line is missing, or that line ends in CRLF",
    errno.ENOEXEC: "It is no program for this machine, and has no #! line",
}
_CHANGE_BASH = "BASH_ENV", "BASHOPTS", "SHELLOPTS", "POSIXLY_CORRECT", "EXECIGNORE"


def spawn(
    argv: Sequence[str],
    variables: Mapping[str, str],
    folder: str | None,
    outputs: Sequence[int],
    tag: int,
    umask: int,
    limits: Mapping[str, Any] | None,
) -> int:
    """Returns its id. Only the caller may wait for it."""
    import subprocess

    def start(argv: Sequence[str], variables: Mapping[str, str], path: str | None = None) -> int:
        process = subprocess.Popen(
            argv,
            executable=path,
            stdout=outputs[0] if outputs else None,
            stderr=outputs[-1] if outputs else None,
            env=variables,
            cwd=folder,
            start_new_session=True,
            umask=umask,
            preexec_fn=(lambda: _set_limits(**limits)) if limits else None,
        )
        process.returncode = 0
        return process.pid

    _family.set_tag(tag)  # Inherited, so the program has it from its first instant.
    try:
        with contextlib.suppress(OSError):  # Then bash finds another way, or gives its own error.
            if path := _program_of_line(argv, variables, folder):
                return start(argv[3].split(), {**variables, "_": path}, path)
        return start(argv, variables)
    except OSError as error:
        is_there = "/" in argv[0] and os.path.isfile(os.path.join(folder or "", argv[0]))
        if is_there and error.errno in _SCRIPT_FAULTS:
            raise OSError(error.errno, _SCRIPT_FAULTS[error.errno], argv[0]) from None
        raise
    finally:
        _family.set_tag(None)


def _program_of_line(
    argv: Sequence[str], variables: Mapping[str, str], folder: str | None
) -> str | None:
    """Its path, if bash would only execute it. Starting bash takes as long as a short job."""
    is_line = len(argv) == 4 and tuple(argv[1:3]) == ("-c", "--")
    if not (is_line and os.path.basename(argv[0]) == "bash" and _PLAIN_WORDS.fullmatch(argv[3])):
        return None
    name = argv[3].partition(" ")[0]
    if name in _BASH_WORDS or (name in _ALIKE_WITHOUT_OPTIONS and " -" in argv[3]):
        return None
    if any(map(variables.get, (*_CHANGE_BASH, f"BASH_FUNC_{name}%%"))):
        return None
    if not os.path.samefile(variables.get("PWD", ""), folder or "."):
        return None  # bash mends that variable, which some programs trust.
    if "/" in name:
        return name
    for entry in variables.get("PATH", "").split(":"):
        if not entry.startswith("/"):
            break
        if os.access(path := f"{entry}/{name}", os.X_OK):
            return path
    return None


def _set_limits(nice: int, cores: list[int], resources: list[list[int]]) -> None:
    """As far as they can still be had. The program's output tells of the rest."""
    changes: list[tuple[str, Any, Any]] = [
        ("nice", os.setpriority, (os.PRIO_PROCESS, 0, nice)),
        ("taskset", os.sched_setaffinity, (0, cores)),
        *(("ulimit", resource.setrlimit, (number, pair)) for number, *pair in resources),
    ]
    refused: dict[str, None] = {}
    for name, change, args in changes:
        try:
            change(*args)
        except (OSError, ValueError):
            refused[name] = None
    if refused:
        words = f"this job cannot have its own {' or '.join(refused)}, and has that of the queue"
        os.write(2, f"--- gpuactors: {words}'s process ---\n".encode())
