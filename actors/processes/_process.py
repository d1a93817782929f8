"""What /proc says of one of a job's processes, and so what part it plays in the job."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from pathlib import Path

from ._family import send, stat_of

# These start one command after another, so a job that is stopping must not let them go on.
_SHELLS = "sh|bash|dash|ash|zsh|ksh|csh|tcsh|fish|xargs|make|parallel"
# These run one program and end with it. Signalled, some would die and others signal everything.
_WRAPPERS = "timeout|time|flock|setsid|uv|uvx|conda|mamba|micromamba|pixi|pdm|tini|dumb-init"
_FILTERS = (
    "tee|cat|grep|egrep|rg|sed|[gm]?awk|cut|tr|sort|uniq|head|tail|ts|jq|pv|logger|"
    "gzip|zcat|pigz|bzip2|xz|zstd|yes|seq|find"
)


class Process:
    """One process at one moment. Making it raises ProcessLookupError if it has gone.

    Attributes:
        cpu_seconds: With those of the children that it has waited for.
        input: The pipe that is its stdin, if one is.
        outputs: What its stdout and stderr are.
        is_daemon: Whether it has given up the job's session, folder and output, as ssh-agent does.
    """

    def __init__(self, pid: int, session: int) -> None:
        if not (stat := stat_of(pid)) or stat[0] == b"Z":
            raise ProcessLookupError(pid)
        self.pid, self.parent = pid, int(stat[1])
        self.cpu_seconds = sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")
        self._start, self.is_stopped = stat[19], stat[0] == b"T"
        self._command = self._read("cmdline")
        self.name = self._read("comm").strip()
        # A script has its own name, and its interpreter's only in the command line.
        self._program = os.path.basename(self._command.partition("\0")[0])
        self.is_shell, self.is_wrapper = self._is_one_of(_SHELLS), self._is_one_of(_WRAPPERS)
        self.is_filter = self._is_one_of(_FILTERS)
        stdin, *self.outputs = (self._link(f"fd/{fd}") for fd in range(3))
        is_detached = int(stat[3]) != session and self._link("cwd") == "/"
        self.is_daemon = is_detached and self.outputs == [os.devnull] * 2
        self.input = stdin if stdin.startswith("pipe:") else None
        masks = re.findall(r"^Sig(Blk|Ign|Cgt):\s*(\w+)", self._read("status"), re.MULTILINE)
        self._masks = {kind: int(mask, 16) for kind, mask in masks}
        self._awaits_signals = "sigtimedwait" in self._read("wchan")

    def has_ended(self) -> bool:
        stat = stat_of(self.pid)
        return not stat or stat[0] == b"Z" or stat[19] != self._start

    def send(self, number: int) -> None:
        if not self.has_ended():  # Its id may be another process's by now.
            send(self.pid, number)

    def ignores(self, number: int) -> bool:
        return self._has("Ign", number)

    def handles(self, number: int) -> bool:
        """Whether it has code of its own for the signal, and so is not simply killed by it."""
        if not self._masks:  # gVisor does not say.
            return self._traps(number) if self.is_shell else True
        if self.is_shell:
            return self._has("Cgt", number)
        return self._has("Cgt", number) or self._has("Blk", number) or self._awaits_signals

    def only_pretends_to_handle(self, number: int) -> bool:
        """bash catches SIGINT always, and with an EXIT trap every signal. Its text tells more."""
        return self._program == "bash" and not self._traps(number)

    def _traps(self, number: int) -> bool:
        text = self._command
        if os.path.isfile(f"/proc/{self.pid}/fd/255"):  # Where bash keeps its script open.
            text += self._read("fd/255")
        name = signal.Signals(number).name.removeprefix("SIG")
        return bool(re.search(rf"\btrap\s((?s:.*)\b(SIG)?{name}|.*\s{number:d})\b", text))

    def _has(self, kind: str, number: int) -> bool:
        return bool(self._masks.get(kind, 0) >> (number - 1) & 1)

    def _is_one_of(self, names: str) -> bool:
        return any(re.fullmatch(names, name) for name in (self.name, self._program))

    def _read(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/{name}").read_text(errors="replace")
        return ""

    def _link(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/{name}")
        return os.devnull
