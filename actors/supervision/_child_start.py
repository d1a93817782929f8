"""A child's first and last steps, whether it is a new interpreter or a fork of the template."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from . import _child, _main_thread
from ._child_signals import follow_parent

_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


def run_child(descriptors: Sequence[int], as_job: bool = False) -> None:
    """Serve the parent. A job's process is like a script's, in its signals and its main thread."""
    if not as_job:
        follow_parent()
        _child.main(*descriptors)
        return
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _main_thread.take_calls_during(lambda: _child.main(*descriptors))


def exit_fork() -> NoReturn:
    """Exit as the interpreter does, but without tearing modules down.

    That would copy every page that is shared with the template: with PyTorch, ten times the cost
    of all the rest of a job.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # The template's objects are frozen, so this lists only those made since the fork.
    files = [one for one in gc.get_objects() if issubclass(type(one), _FILES)]
    for file in *reversed(files), sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            file.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
