"""C++ names, spelled one way whichever compiler they came from."""

from __future__ import annotations

import re

from gpuactors._host import demangle as demangle

_INVENTED_SCOPE = re.compile(r"\(anonymous namespace\)::|_INTERNAL_\w+::|\[abi:\w+\]")
_INTEGER = re.compile(r"\b(?:(?:unsigned|signed|short|long|int|char)\b ?)+(?<! )")


def source_name(symbol: str) -> str:
    """What a programmer calls a function or variable: `ns::scale<float, 3>`."""
    text = readable(symbol)
    if text.endswith(")"):
        text = text[: opening_bracket(text)].removeprefix("void ")
    return tidy(text)


def readable(symbol: str) -> str:
    """A symbol demangled, less the scopes that a compiler invents. Overloads stay distinct."""
    return _INVENTED_SCOPE.sub("", demangle(symbol))


def unqualified(name: str) -> str:
    """A name without the scopes around it. Its template arguments keep theirs."""
    depth = start = 0
    for token in re.finditer(r"[<(]|[>)]|::", name):
        depth += (token[0] in "<(") - (token[0] in ">)")
        if token[0] == "::" and depth == 0:
            start = token.end()
    return name[start:]


def tidy(name: str) -> str:
    """One spelling for a name with template arguments."""
    name = re.sub(r"\s+(?=[>*&,])", "", name)
    name = re.sub(r",\s*", ", ", name)
    name = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name)
    name = re.sub(r"(?<=[< ])((?:[\w:]+ )*?[\w:]+) const\b", r"const \1", name)
    return _INTEGER.sub(_integer, name)


def opening_bracket(text: str) -> int:
    """The index of the bracket that the last character closes."""
    depth = 0
    for index in reversed(range(len(text))):
        depth += {")": 1, "(": -1}.get(text[index], 0)
        if depth == 0:
            return index
    return len(text)


def _integer(match: re.Match[str]) -> str:
    """Turn g++'s `long unsigned int` into `unsigned long`."""
    words = match[0].split()
    size = [word for word in words if word in ("char", "short", "long")] or ["int"]
    signs = ("unsigned", "signed") if size == ["char"] else ("unsigned",)
    return " ".join([word for word in words if word in signs] + size)
