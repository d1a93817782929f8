"""What `gpuactors.services` may use beyond the public names. None of it is promised to users."""

from typing import TYPE_CHECKING

from . import _exit as exit_hooks
from . import _notifier as notifier
from . import _task as tasks
from ._batching import batching_of
from ._call import forked
from ._device import OnFull
from ._failures import Record, add_note, claim_first, detach
from ._functions import check_function, check_result
from ._handle import handle_of
from ._holding import holding
from ._join import chain, derive
from ._loops import wait as wait_async
from ._slot import Slot
from ._target import Kind
from ._waits import (
    Party,
    blockers,
    check_timeout,
    deadline_after,
    parties,
    this_party,
    time_left,
    wait,
)
from .supervision import start_supervisor

if TYPE_CHECKING:
    from .supervision._supervisor import Supervisor as Supervisor

__all__ = [
    "Kind",
    "OnFull",
    "Party",
    "Record",
    "Slot",
    "add_note",
    "batching_of",
    "blockers",
    "chain",
    "check_function",
    "check_result",
    "check_timeout",
    "claim_first",
    "deadline_after",
    "derive",
    "detach",
    "exit_hooks",
    "forked",
    "handle_of",
    "holding",
    "notifier",
    "parties",
    "start_supervisor",
    "tasks",
    "this_party",
    "time_left",
    "wait",
    "wait_async",
]
