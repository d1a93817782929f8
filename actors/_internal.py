"""What `gpuactors.services` may use beyond the public names. None of it is promised to users."""

from . import _exit as exit_hooks
from . import _notifier as notifier
from . import _task as tasks
from ._call import forked
from ._device import OnFull
from ._failures import Record, claim_first, detach
from ._handle import handle_of
from ._holding import holding
from ._join import chain, derive
from ._loops import wait as wait_async
from ._slot import Slot
from ._target import Kind
from ._waits import Party, check_timeout, this_party, wait

__all__ = [
    "Kind",
    "OnFull",
    "Party",
    "Record",
    "Slot",
    "chain",
    "check_timeout",
    "claim_first",
    "derive",
    "detach",
    "exit_hooks",
    "forked",
    "handle_of",
    "holding",
    "notifier",
    "tasks",
    "this_party",
    "wait",
    "wait_async",
]
