"""All that `gpuactors.services` may use of this package beyond its public names.

None of it is promised to users. The underscored members of `Call`, and of its native base, belong
here too: they are private to users, not to services. `_native.pyi` documents each.

- To make a call: `Call(owner)`. The owner tells deadlock detection who must move (`_waits.Owner`).
- Before its work begins: `_start()`. False means that it was cancelled, and must not run.
- To end it: `_resolve(value)`, `_fail(error, what)`, `_reject(NativeError)`, or `_follow(command)`.
  The first of these counts, from any thread; later ones do nothing.
- To look without observing a failure: `_done()`, `_succeeded`, `_value`, `_cancel_requested`.
- To wait: `wait` or `wait_async`, which detect deadlocks. `_wait` does not.
- In a forked child `_inherited` is true and the call never ends. Raise `forked(what)`.

Work outside the registry runs as a `tasks.Task` on a `tasks.TaskPlace`, and its owner calls
`exit_hooks.register`. `notifier` runs callbacks and logs.
"""

from ._core import _expiry as expiry
from ._core import _notifier as notifier
from ._core import _task as tasks
from ._core import _timings as timings
from ._core._call import ended_call as ended_call
from ._core._call import forked as forked
from ._core._checks import seconds as seconds
from ._core._checks import size as size
from ._core._checks import whole_number as whole_number
from ._core._cores import cgroup_folders as cgroup_folders
from ._core._cores import usable_cores as usable_cores
from ._core._failures import UnreadError as UnreadError
from ._core._failures import claim_first as claim_first
from ._core._feed import Feed as Feed
from ._core._feed import closing as closing
from ._core._functions import check_function as check_function
from ._core._functions import check_result as check_result
from ._core._functions import is_generator_function as is_generator_function
from ._core._future import CallFuture as CallFuture
from ._core._inspection import add_note as add_note
from ._core._inspection import as_call_failure as as_call_failure
from ._core._inspection import detach as detach
from ._core._inspection import is_instance as is_instance
from ._core._inspection import name_of as name_of
from ._core._inspection import text_of as text_of
from ._core._iterator import IterableCall as IterableCall
from ._core._join import derive as derive
from ._core._loops import asyncio_waiters as asyncio_waiters
from ._core._loops import stop_if_cancelled as stop_if_cancelled
from ._core._loops import wait as wait_async
from ._core._options import CallOptions as CallOptions
from ._core._options import Time as Time
from ._core._overrides import overridden_in as overridden_in
from ._core._overrides import override_of as override_of
from ._core._stepper import End as End
from ._core._stepper import Recipe as Recipe
from ._core._stepper import Stepper as Stepper
from ._core._stepper import thread_modes as thread_modes
from ._core._waits import ThreadState as ThreadState
from ._core._waits import blockers as blockers
from ._core._waits import check_timeout as check_timeout
from ._core._waits import deadline_after as deadline_after
from ._core._waits import this_thread as this_thread
from ._core._waits import thread_states as thread_states
from ._core._waits import time_left as time_left
from ._core._waits import wait as wait
from ._core._with_blocks import after_leaving as after_leaving
from ._core._with_blocks import mode_blocks as mode_blocks
from ._ids import device_finders as device_finders
from ._ids import device_identities as device_identities
from ._lifecycle import _exit as exit_hooks
from ._lifecycle._drain import live_services as live_services
from ._runtime._batch_policy import BatchPolicy as BatchPolicy
from ._runtime._batch_run import BatchCall as BatchCall
from ._runtime._batching import Batching as Batching
from ._runtime._batching import by_equality as by_equality
from ._runtime._batching import keep_apart as keep_apart
from ._runtime._device import OnFull as OnFull
from ._runtime._entry import ServiceEntry as ServiceEntry
from ._runtime._kept_arrays import kept_view_finders as kept_view_finders
from ._runtime._locks import holding as holding
from ._target import Kind as Kind

# Type checkers take `x as x` as an export, but need the renamed ones listed.
__all__ = ["exit_hooks", "expiry", "notifier", "tasks", "timings", "wait_async"]
