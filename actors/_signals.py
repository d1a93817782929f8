"""Ending the process from a signal or a hook."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ._errors import DeviceFaultError
from ._exit import drain_everything


def exit_if_asked(hook: Callable[[DeviceFaultError], object], fault: DeviceFaultError) -> None:
    try:
        hook(fault)
    except SystemExit as request:
        drain_everything()
        sys.stdout.flush()
        os._exit(request.code if isinstance(request.code, int) else 1)
