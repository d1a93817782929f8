"""What `gpuactors.services` may use beyond the public names. None of it is promised to users."""

from typing import TYPE_CHECKING

from gpuactors._native import CallBase, NativeError

from ._core import _notifier as notifier
from ._core import _task as tasks
from ._core._call import forked
from ._core._checks import seconds, whole_number
from ._core._failures import UnreadError, claim_first
from ._core._functions import check_function, check_result, is_generator_function
from ._core._inspection import (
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
from ._core._iteration import AHEAD, End, Feed, IterableCall, Iteration
from ._core._join import chain, derive
from ._core._loops import stop_if_cancelled
from ._core._loops import wait as wait_async
from ._core._waits import (
    ThreadState,
    blockers,
    check_timeout,
    deadline_after,
    this_thread,
    thread_states,
    time_left,
    wait,
)
from ._handle import handle_of
from ._ids import device_finders
from ._lifecycle import _exit as exit_hooks
from ._runtime._batching import batching_of
from ._runtime._device import OnFull
from ._runtime._entry import ServiceEntry
from ._runtime._locks import holding
from ._target import Kind
from .supervision import dump_error, load_error, start_supervisor
from .supervision._memo import PickleMemo
from .supervision._shortage import FIRST_START_PATIENCE, outlast, shortage_behind

if TYPE_CHECKING:
    from .supervision._supervisor import Supervisor as Supervisor

__all__ = [
    "AHEAD",
    "FIRST_START_PATIENCE",
    "CallBase",
    "End",
    "Feed",
    "IterableCall",
    "Iteration",
    "Kind",
    "NativeError",
    "OnFull",
    "PickleMemo",
    "ServiceEntry",
    "ThreadState",
    "UnreadError",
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
    "device_finders",
    "dump_error",
    "exit_hooks",
    "forked",
    "handle_of",
    "holding",
    "is_for_this_thread",
    "is_generator_function",
    "is_instance",
    "load_error",
    "name_of",
    "notifier",
    "outlast",
    "seconds",
    "shortage_behind",
    "start_supervisor",
    "stop_if_cancelled",
    "tasks",
    "text_of",
    "this_thread",
    "thread_states",
    "time_left",
    "traceback_of",
    "type_name",
    "wait",
    "wait_async",
    "whole_number",
]
