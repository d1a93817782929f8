"""What `gpuactors.services` may use beyond the public names. None of it is promised to users."""

from typing import TYPE_CHECKING

from . import _exit as exit_hooks
from . import _notifier as notifier
from . import _task as tasks
from ._batching import batching_of
from ._call import forked
from ._checks import seconds, whole_number
from ._device import OnFull
from ._failures import Record, claim_first
from ._functions import check_function, check_result, is_generator_function
from ._handle import handle_of
from ._holding import holding
from ._inspection import (
    add_note,
    as_call_failure,
    detach,
    is_for_this_thread,
    is_instance,
    name_of,
    text_of,
    traceback_of,
    type_name,
)
from ._iteration import AHEAD, End, Feed, IterableCall, Iteration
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
    "AHEAD",
    "End",
    "Feed",
    "IterableCall",
    "Iteration",
    "Kind",
    "OnFull",
    "Party",
    "Record",
    "Slot",
    "add_note",
    "as_call_failure",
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
    "is_for_this_thread",
    "is_generator_function",
    "is_instance",
    "name_of",
    "notifier",
    "parties",
    "seconds",
    "start_supervisor",
    "tasks",
    "text_of",
    "this_party",
    "time_left",
    "traceback_of",
    "type_name",
    "wait",
    "wait_async",
    "whole_number",
]
