"""The user's own headers: which ones a source may read, and clean copies of odd ones."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from ._source import NOT_TEXT, Source, decode, encode, include_line, printable

# Definitions count too, since `#include MACRO` takes its file name from one.
_DIRECTIVE = re.compile(r"#[ \t]*(?:include|define|if|elif).*")
_FILE = re.compile(r'"([^"\n]+)"|<([\w./+-]+)>')
_COMPUTED_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_MOST_ENTRIES = 5000  # Of the folders that are searched for a header whose name is computed.
_MOST_HEADER_BYTES = 1 << 20


def header_candidates(source: Source) -> list[Path]:
    """Every place in the user's folders where the compiler may look, with a file there or not.

    Conditions are not evaluated, so this errs towards too many. Given the absent ones, the cache
    notices a new header that shadows an old one.
    """
    return list(_scan(source))


def possible_headers(source: Source) -> list[Path] | None:
    """`header_candidates`, for a compiler that does not tell what it read. None if too many.

    Macros can make any name, so after `#include MACRO` every small file in the folders counts.
    """
    found = _scan(source)
    paths, entries = list(found), 0
    if any(map(_COMPUTED_INCLUDE.search, filter(None, [encode(source.text), *found.values()]))):
        for top in source.include_dirs:
            for folder, folders, files in os.walk(top, followlinks=True):
                folders[:] = [name for name in folders if not name.startswith(".")]
                if (entries := entries + len(folders) + len(files)) > _MOST_ENTRIES:
                    return None
                paths += filter(_is_small, (Path(folder, name) for name in files))
    return paths


def _is_small(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.stat().st_size <= _MOST_HEADER_BYTES
    return False


@contextlib.contextmanager
def with_readable_headers(source: Source) -> Iterator[Source]:
    """The source to give a compiler, valid inside the block.

    If some header has a byte-order mark or odd line ends, its folders and absolute paths lead to a
    temporary tree of clean copies. Diagnostics still name the originals.
    """
    headers = {path: data for path, data in _scan(source).items() if data is not None}
    if all(_is_clean(data) for data in headers.values()):
        yield source
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="gpuactors-") as root:

        def mirrored(path: Path) -> Path:
            return Path(root, *Path(os.path.normpath(path)).parts[1:])

        def to_copy(match: re.Match[str]) -> str:
            path = Path(match[1] or match[2])
            return f'"{mirrored(path)}"' if path in headers else match[0]

        def redirected(text: str) -> str:
            return _DIRECTIVE.sub(lambda line: _FILE.sub(to_copy, line[0]), text)

        options = list(source.options)
        for index, option in enumerate(options):
            if (path := Path(option.removeprefix("--pre-include="))) in headers:
                options[index] = f"--pre-include={mirrored(path)}"
        for folder in source.include_dirs:
            mirrored(folder).mkdir(parents=True, exist_ok=True)
        for path, data in headers.items():
            copy = mirrored(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(
                encode(f'#line 1 "{printable(path)}"\n{redirected(_clean_text(data))}')
            )
        yield attrs.evolve(
            source,
            text=redirected(source.text),
            options=tuple(_FILE.sub(to_copy, option) for option in options),
            include_dirs=(*map(mirrored, source.include_dirs), *source.include_dirs),
        )


def _clean_text(data: bytes) -> str:
    text = decode(data)
    # Left to the compiler to raise, since only it knows whether the header is included.
    return f"#error This header {NOT_TEXT}.\n" if "\0" in text else text


def _is_clean(data: bytes) -> bool:
    return encode(_clean_text(data)) in (data, data + b"\n")


def _scan(source: Source) -> dict[Path, bytes | None]:
    found: dict[Path, bytes | None] = {}
    visited: set[str] = set()
    pending: list[tuple[str, tuple[Path, ...]]] = [(source.text, ())]
    for option in source.options:
        pending.append((include_line(option) or f"#define {option}", ()))
    while pending:
        text, beside = pending.pop()
        for name in _file_names(text):
            folders = (Path("/"),) if os.path.isabs(name) else (*beside, *source.include_dirs)
            for path in (folder / name for folder in folders):
                if path in found:
                    continue
                found[path] = data = read_header(path)
                # By real path, or headers that include each other through `..` would never end.
                if data is not None and (real := os.path.realpath(path)) not in visited:
                    visited.add(real)
                    pending.append((decode(data), (path.parent,)))
    return found


def _file_names(text: str) -> Iterator[str]:
    for directive in _DIRECTIVE.findall(text.replace("\\\n", "")):
        for quoted, angled in _FILE.findall(directive):
            name = quoted or angled
            if "include" in directive or re.search(r"\.(h|cu|in|def)\w*$", name):
                yield name


def read_header(path: Path) -> bytes | None:
    """A regular file's contents, or None where a compiler would find nothing to read."""
    try:
        return path.read_bytes() if path.is_file() else None
    except (OSError, ValueError):
        return None
