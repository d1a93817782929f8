"""The queue's subcommands, each a function of its options. They start fast, so import little."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from ..queue._client import as_utf8, ask, current_surroundings, new_token
from ..queue._input import BadInput, name_of_file, read_file
from ._text import describe_outcome, printable

_FOLLOW_SECONDS = 0.1
_CHUNK = 1 << 16
_MOST_NOTES = 20
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BETWEEN_LINE_ENDS = re.compile(r"[^\r\n]+")


def add(argv: list[str], shell: str | None, file: str | None, needs: list[Any] | None) -> None:
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if bool(argv) + (shell is not None) + (file is not None) != 1:
        raise BadInput("add takes one of: -- PROGRAM ARG..., --shell LINE, and --file FILE.")
    data = "" if file is None else read_file(file).decode("latin-1")
    first, last = ask(
        "add",
        token=new_token(),
        surroundings=current_surroundings(),
        needs=[(key, as_utf8(text)) for key, text in needs or ()],
        source=file and name_of_file(file),
        work=(list(map(as_utf8, argv)), shell and as_utf8(shell), data),
    )
    print(*range(first, last + 1), sep="\n")


def status(watch: bool, as_json: bool) -> None:
    if not as_json:
        from . import _status

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        (_status.watch if watch else _status.show)(lambda most: ask("status", most=most))
        return
    if watch:
        raise BadInput("--watch shows a table. Use it or --json.")
    separator, last = "[", 0
    while jobs := ask("jobs", after=last):
        print(separator, ",\n  ".join(map(json.dumps, jobs)), sep="\n  ", end="")
        separator, last = ",", jobs[-1]["job"]
    print("\n]" if last else "[]")


def logs(name: str, follow: bool) -> None:
    number, path = ask("log", name=as_utf8(name))
    if sys.stdout is None:
        raise BadInput("standard output is closed.")
    decoder = codecs.getincrementaldecoder("utf-8")("replace") if sys.stdout.isatty() else None
    offset, is_last_look = 0, not follow
    ended: list[dict[str, Any]] | None = None
    while True:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
            # A job that has cut its log short, as `> /dev/stdout` does, has begun it again.
            log.seek(offset if offset <= log.seek(0, os.SEEK_END) else 0)
            while data := log.read(_CHUNK):
                sys.stdout.buffer.write(_harmless(decoder.decode(data)) if decoder else data)
            offset = log.tell()
        sys.stdout.flush()
        if is_last_look:
            _say(_describe_failure(job) for job in ended or () if job["outcome"] == "waiting")
            return
        ended = ask("wait", names=[str(number)], seconds=_FOLLOW_SECONDS)
        is_last_look = ended is not None


def wait(names: list[str]) -> int:
    if names:
        look = functools.partial(ask, "wait", names=ask("numbers", names=list(map(as_utf8, names))))
    else:
        look = functools.partial(ask, "wait_for_all", since=ask("last_wait"))
    while (unsuccessful := look()) is None:
        pass
    if not names:
        until, unsuccessful = unsuccessful
        ask("waited", until=until)
    notes = list(map(_describe_failure, unsuccessful))
    _say(
        notes[:_MOST_NOTES]
        + [f"and {len(notes) - _MOST_NOTES:,} more."] * (len(notes) > _MOST_NOTES)
    )
    return 1 if unsuccessful else 0


def cancel(names: list[str]) -> None:
    _say(ask("cancel", names=list(map(as_utf8, names))))


def retry(names: list[str]) -> None:
    ask("retry", token=new_token(), names=list(map(as_utf8, names)))


def suspend(name: str) -> None:
    ask("suspend", name=as_utf8(name))


def resume(name: str) -> None:
    _say(ask("resume", name=as_utf8(name)))


def queue(**settings: Any) -> None:
    if address := settings["scheduler"]:
        from ..queue._pools import Pools, open_pool

        settings["scheduler"] = os.path.abspath(address) if os.path.isfile(address) else address
        with contextlib.closing(Pools()) as trial:  # So that a mistake changes nothing.
            trial.use(open_pool(settings["devices"] or ["host:0"], 1, address))
    if any(value is not None for value in settings.values()):
        ask("configure", **settings)
    overview = ask("status", most=0)
    devices = overview["devices"]
    print("devices:", ", ".join(device["id"] for device in devices) or "none")
    if overview["scheduler"]:
        print("scheduler:", printable(overview["scheduler"]))
    print("jobs per device:", overview["jobs_per_device"])
    print("waits for other programs:", "yes" if overview["wait"] else "no")
    print("paused:", "yes" if overview["paused"] else "no")
    print("folder:", printable(overview["folder"]))
    print("process:", overview["pid"])
    _say(overview["problems"])


def _describe_failure(job: dict[str, Any]) -> str:
    if verb := {"waiting": "start", "suspended": "resume"}.get(job["outcome"]):
        return f"job {job['job']} cannot {verb}: {job['why']}"
    outcome = describe_outcome(job["outcome"], job["status"])
    return f"job {job['job']} {outcome}: {job['error'] or job['command']}"


def _harmless(output: str) -> bytes:
    """A job's output with nothing that could drive the terminal, but for its line ends."""
    text = _BETWEEN_LINE_ENDS.sub(lambda line: printable(line[0]), _TERMINAL_CODE.sub("", output))
    return text.encode(sys.stdout.encoding, "backslashreplace")


def _say(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"gpuactors: {printable(note)}", file=sys.stderr)
