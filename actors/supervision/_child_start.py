"""A child's first steps, whether it is a new interpreter or a fork of the template."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from . import _child, _main_thread
from ._child_signals import follow_parent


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
