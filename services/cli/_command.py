"""The `gpuactors` command's arguments. Each subcommand is imported only when it is chosen."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..queue._input import BadInput, Failure
from ._text import printable

_REFUSED = 2  # As argparse has it.
_INTERRUPTED, _READER_HAS_GONE = 130, 141
_MOST_PER_DEVICE = 256  # Each takes a thread from the start.


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        status = _call(options.pop("command"), options)
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again as it exits.
        return _READER_HAS_GONE
    except Exception as error:
        if not isinstance(error, BadInput | Failure | OSError):
            from ...actors import Error

            if not isinstance(error, Error):
                raise
        print("gpuactors:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return _REFUSED if isinstance(error, BadInput) else 1


def _call(command: str, options: dict[str, Any]) -> int:
    if command == "run":
        from ._run import RunOptions, run

        return run(RunOptions(**options))
    if command == "devices":
        from ._device_list import list_devices

        return list_devices(options["json"])
    if command == "doctor":
        from ._doctor import doctor

        return doctor()
    from . import _queue_commands

    return getattr(_queue_commands, command)(**options) or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuactors", description="Run jobs on this machine's devices, or look at them."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_queue_commands(commands.add_parser)
    _add_run_arguments(
        commands.add_parser(
            "run",
            help="run a file of shell commands, each on a free GPU",
            description="Run each line of FILE in a shell of its own, which sees only the GPUs "
            "that it was given. The status is 0 only if every job succeeded.",
        )
    )
    listing = commands.add_parser("devices", help="list the devices, their use and free memory")
    listing.add_argument("--json", action="store_true", help="print JSON, with memory in bytes")
    commands.add_parser(
        "doctor",
        help="check the installation and run a kernel on each device",
        description="Check the installation, run a kernel on each device, and say how to fix what "
        "is missing. The status is 1 if a check fails. Having no GPU is not a failure.",
    )
    return parser


def _add_queue_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    def takes_jobs(name: str, count: str | None, help: str) -> argparse.ArgumentParser:
        parser = command(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        dest = "names" if count else "name"
        parser.add_argument(dest, metavar="JOB", nargs=count, help="a job's number or name")
        return parser

    _add_job_arguments(
        command(
            "add",
            help="add a job to your queue, and print its number",
            usage="%(prog)s [options] (-- PROGRAM ARG... | --shell LINE | --file FILE)",
            description="Add a job to your queue on this machine, and print its number. It runs "
            "in the current folder, with the current environment.",
        )
    )
    add = command("status", help="show the queue's GPUs and jobs").add_argument
    add("--watch", action="store_true", help="keep it up to date until Ctrl-C")
    add("--json", dest="as_json", action="store_true", help="print every job as JSON")
    add = takes_jobs("logs", None, "print a job's output").add_argument
    add("-f", "--follow", action="store_true", help="go on until the job has ended")
    takes_jobs("wait", "*", "wait for those jobs, or for all; the status is 0 only if they succeed")
    takes_jobs("cancel", "+", "stop jobs, or keep them from starting")
    takes_jobs("retry", "+", "queue jobs again that did not succeed")
    takes_jobs("suspend", None, "stop a job where it is, and free its GPU")
    takes_jobs("resume", None, "let a suspended job go on")
    settings = command("queue", help="show or change the queue's settings")
    _add_device_arguments(settings)
    settings.add_argument(
        "--no-scheduler",
        dest="scheduler",
        action="store_const",
        const="",
        help="use this machine's devices again",
    )
    settings.add_argument(
        "--jobs-per-device",
        metavar="N",
        type=_checked_by("whole_number", least=1, most=_MOST_PER_DEVICE),
        help="jobs that may share a device (at first: 1)",
    )
    settings.add_argument(
        "--wait",
        action=argparse.BooleanOptionalAction,
        help="keep off a GPU that another program is using (at first: it does)",
    )
    add = settings.add_mutually_exclusive_group().add_argument
    add("--pause", dest="paused", action="store_const", const=True, help="start no more jobs")
    add("--resume", dest="paused", action="store_const", const=False, help="start jobs again")


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    def need(key: str, metavar: str, help: str) -> None:
        """The queue checks these, as it does a line's."""
        options: dict[str, Any] = {"metavar": metavar, "type": lambda text: (key, text)}
        add(f"--{key}", dest="needs", action="append", help=help, **options)

    add = parser.add_argument
    add(
        "argv",
        metavar="PROGRAM ARG...",
        nargs=argparse.REMAINDER,
        help="what to run, with no shell",
    )
    add("--shell", metavar="LINE", help="a line of bash to run")
    add("--file", metavar="FILE", help="a job for each line, or - for standard input")
    need("gpus", "N", "GPUs for the job, or 0 (default: 1)")
    need("memory", "SIZE", "start only where this much memory is free, such as 10G")
    need("after", "JOB", "start only once that job has succeeded; repeat it for several")
    need("priority", "N", "higher starts first (default: 0)")
    need("name", "NAME", "what to call the job, in place of its number")
    need("retries", "N", "how often to run it again if it fails (default: 0)")
    need("run-limit", "TIME", "stop it after this long, such as 90 (seconds) or 12h")
    need("grace", "TIME", "how long it has from a stop signal until it is killed (default: 30s)")
    add(
        "--preempt",
        dest="needs",
        action="append_const",
        const=("preempt", ""),
        help="if no GPU is free, suspend a job of yours that has a lower priority",
    )


def _add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        dest="devices",
        metavar="D",
        action="extend",
        type=_parse_devices,
        help="a device to use, such as 0, cuda:0, a UUID or host:0; repeat it or use commas "
        "for several (default: all, which is every GPU)",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        type=_parse_name,
        help="use the devices of the workers of this Dask scheduler, or of this scheduler file",
    )


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    def count(name: str, least: int, help: str, most: int | None = None) -> None:
        parse = _checked_by("whole_number", least=least, most=most)
        add(name, metavar="N", type=parse, default=least, help=f"{help} (default: {least})")

    def time(name: str, default: float | None, help: str) -> None:
        parse = _checked_by("seconds", zero=default is not None)
        add(name, metavar="TIME", type=parse, default=default, help=help)

    add = parser.add_argument
    add("file", metavar="FILE", help="one command a line, or - for standard input")
    _add_device_arguments(parser)
    count("--gpus", 1, "GPUs for each job")
    count("--jobs-per-device", 1, "jobs that may share a device", most=_MOST_PER_DEVICE)
    add(
        "--memory",
        metavar="SIZE",
        type=_checked_by("size"),
        default=0,
        help="start a job only where this much memory is free, such as 10G",
    )
    count("--retries", 0, "how often to run a failed job again")
    time("--run-limit", None, "stop a job after this long, such as 90 (seconds) or 12h")
    time("--grace", 30.0, "how long a job has from a stop signal until it is killed (default: 30s)")
    time("--stagger", 0.0, "the least time between the starts of two jobs")
    add(
        "--logs",
        metavar="DIR",
        type=_parse_name,
        help="the folder for the logs and the store (default: jobs.logs, for jobs.txt)",
    )
    add("--resume", action="store_true", help="skip the commands that DIR shows to have succeeded")
    add(
        "--no-wait",
        dest="wait",
        action="store_false",
        help="start jobs even on a GPU that another program is using",
    )
    add("--json", action="store_true", help="print the outcomes as JSON")


def _checked_by(check: str, **limits: Any) -> Callable[[str], Any]:
    """An option's type, from the library's check of such options."""

    def parse(text: str) -> Any:
        from ...actors import lowlevel

        try:
            value = int(text) if check == "whole_number" and text.isdecimal() else text
            return getattr(lowlevel, check)("it", value, **limits)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(error) from None

    return parse


def _parse_devices(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} lacks a device's name.")
    return names


def _parse_name(text: str) -> str:
    if not text:  # An unset shell variable, which would pass for the current folder, or for none.
        raise argparse.ArgumentTypeError("the name is empty.")
    return text
