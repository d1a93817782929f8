"""What a child takes from its parent, so that it finds the same files and the same modules."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Mapping
from typing import NamedTuple

_MAIN_GUARD = "__name__ == '__main__'"

fork_hooks: list[str] = []
"""Modules for every template that imports anything. Each has three functions with no result.

`check_import(name)` may refuse a module that has just been preloaded. `before_forks()` runs once in
the template, and `after_fork()` in each fork.
"""

variables_read_natively = ["PYTHON", "LD_", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_", "GPUACTORS_"]
"""How the names of variables begin that are read at a start or an import, but not through `os`.

Those that begin with the name of a preloaded library count too.
"""


class Environment(NamedTuple):
    """What a new process takes from its parent. `path` is `sys.path`."""

    variables: Mapping[str, str]
    folder: str | None
    path: tuple[str, ...]

    @classmethod
    def current(cls, folder: str | None) -> Environment:
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        return cls(dict(os.environ), folder, path)


def module_files() -> dict[str, str | None]:
    """Where each module was loaded from. None marks a package with no file of its own."""
    files: dict[str, str | None] = {}
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and name != "__main__":
            names = object.__getattribute__(module, "__dict__")  # Wakes no lazy module.
            file = names.get("__file__")
            if isinstance(file, str) and file.endswith(".py") and names.get("__name__") == name:
                files[name] = file
    for name in list(files):
        while (name := name.rpartition(".")[0]) and name not in files:
            files[name] = None
    if script := _guarded_script():
        files["__main__"] = script
    return files


@functools.cache
def _guarded_script() -> str | None:
    """This program's script, if its first child was started under its guard.

    Importing any other would start that child again.
    """
    import ast  # Here, since every template imports this file, and is to start fast.
    import linecache
    import threading
    import traceback

    main = vars(sys.modules["__main__"])
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    lines = [n for one, n in traceback.walk_stack(frame) if one.f_globals is main] if frame else []
    if not lines or main.get("__spec__") is not None:
        return None
    path: str = main.get("__file__", "")
    with contextlib.suppress(SyntaxError, ValueError):  # It may have been edited since.
        for block in ast.parse("".join(linecache.getlines(path))).body:
            is_guard = isinstance(block, ast.If) and ast.unparse(block.test) == _MAIN_GUARD
            if is_guard and block.lineno <= lines[-1] <= (block.end_lineno or 0):
                return path
    return None


class ParentsModules:
    """The last resort of an import: the file that the parent loaded under that name."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def install(self) -> None:
        sys.meta_path.append(self)
        if script := self._files.get("__main__"):  # For what multiprocessing's `spawn` starts.
            sys.modules["__main__"].__file__ = script
        if "__mp_main__" in self._files:
            # The parent's script, as multiprocessing names it. Its import takes that name here too.
            importlib.import_module("multiprocessing")
            sys.modules.pop("__mp_main__", None)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file)
