"""Two facts that g++ leaves in its object files, and that Clang has to be asked for."""

from __future__ import annotations

import re

_ARGUMENTS = re.compile(r"^(@\.args[.\d]*) = .*\{ i32 (\d+) \}", re.MULTILINE)
_ANNOTATION = re.compile(r"\{ ptr @(\w+), ptr [^{}]*, ptr (@\.args[.\d]*) \}")
_SUGGESTION = re.compile(r"no member named '(\w+)' in the global namespace; did you mean '(\S+)'")


def launch_bounds(llvm_ir: str) -> dict[str, int]:
    """By symbol, from the annotations that ga_host.h turns `__launch_bounds__` into."""
    values = dict(_ARGUMENTS.findall(llvm_ir))
    annotations = _ANNOTATION.findall(llvm_ir)
    return {symbol: int(values[name]) for symbol, name in annotations if name in values}


def suggested_names(log: str) -> dict[str, str]:
    """The namespaces of `extern "C"` definitions, which only its error messages give."""
    return {name: full for name, full in _SUGGESTION.findall(log) if full.endswith(f"::{name}")}
