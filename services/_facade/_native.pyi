"""The native core. Only `_wait`, `take` and what says so give up the GIL."""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from gpuactors.actors._core._call import Call
from gpuactors.actors._core._failures import StoredError
from gpuactors.actors._core._task import Role, Task, TaskPlace
from gpuactors.actors._core._waits import RunningTask, ThreadState
from gpuactors.actors._runtime._batching import Batching

# actors/native

class NativeError:
    """An error made without the GIL: the name of a class in _errors.py, and its arguments."""

    def __init__(self, type: str, arguments: Sequence[str], /) -> None: ...
    @property
    def type(self) -> str: ...
    @property
    def arguments(self) -> list[str]: ...
    def observe(self) -> bool:
        """True for the first to do so."""

class CallBase:
    """Something that is settled exactly once. Later attempts do nothing."""

    _value: Any
    _owner: Any
    _name: str | None  # Its function's name.
    _place: object  # Where that runs, or None.
    def __new__(cls, owner: object = None, /) -> Self: ...
    @property
    def _error(self) -> StoredError | None: ...
    @property
    def _failure(self) -> NativeError | None: ...
    @property
    def _label(self) -> str:
        """What a native command calls itself. It may be empty."""
    @property
    def _issued(self) -> bool:
        """Whether it no longer needs its owner."""
    @property
    def _cancel_requested(self) -> bool: ...
    @property
    def _inherited(self) -> bool:
        """Whether it was made before this process was forked."""
    def result(self, timeout: float | None = None) -> Any: ...
    def _done(self) -> bool: ...
    def _wait(self, timeout: float | None, /) -> bool: ...
    @property
    def _succeeded(self) -> bool: ...
    @property
    def _may_be_brief(self) -> bool:
        """Whether it has ended, or is a native command, which can end while we hold the GIL."""
    def _linger(self) -> bool:
        """Spin for some microseconds, if that has been paying. True if it has ended."""
    def _start(self) -> bool:
        """Make it too late to cancel. False if it has already ended."""
    def _expire(self) -> bool:
        """Make it too late to start. If this is True, the caller must fail it."""
    @property
    def _expired(self) -> bool: ...
    def _cancel(self) -> bool: ...
    def _settle(
        self, value: object, error: StoredError | None, wake_later: bool = False, /
    ) -> bool:
        """With `wake_later`, sleeping waiters wake at this thread's next `Mailbox.take`."""
    def _reject(self, failure: NativeError, /) -> None: ...
    def _follow(self, leader: CallBase, /) -> None:
        """End when a native command does, and with its failure."""
    def _notify(self, callback: Callable[[], object], /) -> None:
        """Hand the callback to the notifier when it ends."""

class TaskBase:
    """The fields of a `Task`, and the steps that every one goes through."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    role: Role
    blocking: bool  # Whether the sender is about to wait for it.
    waits_in_send: bool  # Whether `send` may do that waiting, with no time-out.
    cast: Callable[[Any], Any] | None
    timeout: float | None  # Its handle's time-out, for a generator's steps.
    run_limit: float | None  # Only for a target that can kill its calls.
    priority: float
    is_ranked: bool  # Whether `priority` applies. Nothing passes a task that is not.
    takes_room: bool  # Whether it counts towards its mailbox's limit.
    requests: int  # How many of its service's requests it stands for.
    is_plain: bool  # True only if `fn` is a function that is not async and makes no generator.
    batching: Batching | None  # If it is an item for a batch.
    group: Hashable  # Only items with equal ones share a batch.
    cost: float
    name: str
    call: Call[Any]
    site: tuple[str, int] | None  # Where `submit` was called.
    context: contextvars.Context
    sender: ThreadState
    entry: TaskPlace
    outer: RunningTask | None  # The call it runs inside.
    sent_at: int
    started_at: int
    expires_at: int  # Or 0.
    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        role: Role = ...,
        blocking: bool = True,
        cast: Callable[[Any], Any] | None = None,
        timeout: float | None = None,
        priority: float = 0,
        place: object = None,
    ) -> None: ...
    def offer(self, runner: object, mailbox: Mailbox, state: ServiceState, /) -> bool:
        """Post a user's call from an outside thread, if there is room. False if it was not posted.

        With `waits_in_send`, it then waits for the call to end.
        """
    def start(self) -> bool:
        """Its call's `_start`, after `expire` if the time for that has come."""
    def run(self, me: ThreadState, /) -> None:
        """Run it on the thread that now owns its service, and settle its call."""
    def perform(self, me: ThreadState, observed: bool = True) -> tuple[Any, Call[Any] | None]:
        """Run `entry.invoke` as this thread's current task, in the sender's context."""
    def succeed(self, me: ThreadState, value: object, device_work: Call[Any] | None, /) -> None:
        """End its call with `checked(value)`, once any device work has ended."""
    def forget(self) -> None:
        """Drop the arguments. Do it before the waiter wakes, which expects their memory back."""

def like_runs(items: list[Task], /) -> list[list[Task]]:
    """Cut wherever the method, service, cast, priority or `group` object changes."""

def take_items(mailbox: Mailbox, /) -> tuple[list[Task], float | None]:
    """On the runner: the items at the head of the queue.

    Also the priority of the message behind them, if any: minus infinity for one that has none.
    """

def batching_of(fn: object, /) -> Batching | None:
    """None unless `@batched` returned that very function."""

def use_task_module(*python_layer: object) -> None:
    """Give native code the fields of `PythonLayer`, in their order."""

class ServiceState:
    @property
    def phase(self) -> int: ...
    def advance(self, to: int, /) -> None: ...

class Mailbox:
    reserved: bool
    def __init__(self, limit: int, fault_call: CallBase, independent: bool = False, /) -> None: ...
    def post(
        self,
        call: CallBase,
        task: Task | None,
        state: ServiceState,
        last_admitted_phase: int,
        bounded: bool,
        admission: CallBase | None,
    ) -> int: ...
    def withdraw(self, admission: CallBase, /) -> bool: ...
    is_gathering: bool  # While set, commands wait for the calls that the runner has taken.
    def take(self, deadline_ns: int | None, /) -> Task | None: ...
    def hold(self, count: int, /) -> None:
        """So many of the calls that the runner has taken count towards the limit."""
    def fail_pending(self, failure: NativeError, /) -> None: ...
    def fail_taken(self, failure: NativeError, /) -> None: ...
    def remove(self, call: CallBase, /) -> None: ...
    def close(self) -> None: ...
    def claim(self) -> bool: ...
    def next_priority(self) -> float | None: ...
    def holds(self, state: ServiceState, /) -> bool: ...
    def size(self) -> int: ...
    def idle_mark(self) -> int: ...

class FairLock:
    def __init__(self, fault_call: CallBase, /) -> None: ...
    def enter(self, request: CallBase, shared: bool, priority: float | None = None, /) -> None: ...
    def leave(self, request: CallBase, /) -> None: ...
    def ahead_of(self, request: CallBase, /) -> list[int]: ...
    def waiting(self) -> int: ...
    def idle_mark(self) -> int: ...

class Waker:
    def fileno(self) -> int: ...
    def watch(self, call: CallBase, token: int, /) -> None: ...
    def take(self) -> list[int]: ...
    def close(self) -> None: ...

def notifier_push(callback: Callable[[], object], /) -> None: ...
def notifier_add_user(user: int, /) -> bool: ...
def notifier_remove_user(user: int, /) -> bool: ...
def notifier_has_users() -> bool: ...
def notifier_claim() -> bool: ...
def notifier_idle_mark() -> int: ...
def notifier_backlog() -> list[Callable[[], object]]: ...
def notifier_take(deadline_ns: int | None, /) -> tuple[Any, bool] | None:
    """An object, and whether to call it before dropping it. At the deadline, (None, False)."""

def await_readable(fd: int, milliseconds: int, /) -> bool:
    """Wait without the GIL, spinning at first if that has been paying. A signal may end it."""

def is_plain(value: object, room: int, /) -> bool:
    """Whether it has only numbers, texts, tuples, lists and dicts, in about that many bytes."""

def memory_fence() -> None:
    """No later read of shared memory moves ahead of an earlier write."""

def store_when_done(call: CallBase, address: int, value: int, /) -> None:
    """Write the 64-bit number as the call ends, without the GIL. The memory must last till then."""

def receive_now(fd: int, most: int, most_descriptors: int, /) -> tuple[bytes, bytes] | None:
    """A packet and its descriptors' numbers, as C ints. None if the socket is empty."""

def send_now(fd: int, packet: bytes, /) -> bool:
    """False if the socket is full. Like `receive_now`, it keeps the GIL."""

class SocketLoan:
    """A socket that its reader lends to one thread at a time, for one request and its answer."""

    def __init__(self, answer_prefix: bytes, most_bytes: int, /) -> None: ...
    def begin(self, fd: int, /) -> None: ...
    def end(self) -> Any:
        """Wait for a borrower. Returns its request if that is unanswered, or None."""

    def exchange(self, packet: bytes, request: object, milliseconds: int, /) -> bytes | bool:
        """The answer. Or whether the packet was sent, and `request` left for `end`."""

def set_usable_cores(cores: int, /) -> None: ...
def thread_serial() -> int: ...
def force_exit_status(status: int, /) -> None:
    """Whatever else happens, a normal exit ends with this status."""

def fail_at_exit() -> None: ...
def trap_signal(number: int, /) -> None:
    """Ahead of its Python handler, note the first signal and end the process at the second."""

def note_signal(number: int, /) -> bool: ...
def await_signal() -> int:
    """Wait, without the GIL, for the first signal to be noted."""

def expect_own_signal() -> None:
    """Let the next signal through to its Python handler without counting it."""

# services/gpu/native

class Client:
    """One open device. Whatever may block gives up the GIL."""

    def __init__(
        self,
        *,
        context: object,
        table: object,
        device: str,
        memory: int,
        dlpack_device: tuple[int, int],
        shares_streams: bool,
        policy: int,
        streams: int,
        chains: bool,
        debug: bool,
        sanitized: bool,
        mailbox: Mailbox,
        state: ServiceState,
        device_lock: FairLock | None,
        service_lock: FairLock | None,
        runner: object,
        call_type: type[CallBase],
        buffer_type: type[View],
        priority: object,
    ) -> None: ...
    def send(
        self,
        steps: Sequence[Step],
        keep: object = None,
        non_blocking_type: type[CallBase] | None = None,
        replayed: bool = False,
        timed: bool = False,
        until: int = 0,
        streams: Sequence[int] = (),
        after: Sequence[tuple[Client, CallBase]] = (),
        for_peer: bool = False,
        on_service_stream: bool = False,
    ) -> Any:
        """Send the steps as one command, which holds `keep` until it ends. Returns its Call."""
    def send_fixed(self, steps: tuple[Step, ...], /) -> Call[Any]:
        """The same with no options. It refuses a buffer that has been freed."""
    def check_not_freed(self, steps: Sequence[Step], /) -> None: ...
    def send_fence(self, kind: int, type: type[CallBase], /) -> Any: ...
    def flush(self) -> Call[None]:
        """A call that ends once all that the engine has accepted is issued."""
    def accept(self, call: CallBase, /) -> bool:
        """Give the engine a command now. False if it uses a buffer that is still queued."""
    def wrap(
        self,
        shape: tuple[int, ...],
        dtype: object,
        kind: int = 0,
        address: int = 0,
        keep: object = None,
    ) -> Any:
        """A Buffer over a new block. Nothing is sent."""
    def allocate(self, shape: object, dtype: object, zeroed: bool) -> Any: ...
    # Each of these sends the usual case, and gives None for any other.
    def upload(self, array: object) -> Any: ...
    def write(self, buffer: View, array: object) -> Call[None] | None: ...
    def download(self, buffer: View, array: object, /) -> Any: ...
    def fill(self, buffer: View, value: object) -> Call[None] | None: ...
    def copy(self, source: View, target: object) -> Call[None] | None: ...
    def copy_to_peer(
        self, source: View, target: View, after: Sequence[tuple[Client, CallBase]], /
    ) -> Call[None]: ...
    def borrow(self, array: ForeignArray, keep: object, /) -> Any:
        """A Buffer over an array that has been checked."""
    def current_streams(self) -> set[int]:
        """This thread's, in the libraries that have started."""
    def is_capturing(self) -> bool:
        """Whether one of those is being captured."""
    def count_using(self, change: int, /) -> None:
        """While the count is above 0, no work on buffers passes a Python call."""
    def sends_inline(self) -> bool:
        """Whether this thread's commands go to the engine without passing the mailbox."""
    def is_on_own_runner(self) -> bool: ...
    def has_unissued(self) -> bool: ...
    def has_failed(self, since: int, /) -> bool:
        """Whether one of this thread's commands from that time on has failed, unobserved."""
    def peak_bytes(self) -> int: ...
    def open_service_stream(self, own: int | None, reserved: bool = False) -> tuple[int, int]:
        """The number and handle of the shared runner's stream, or of an own runner's."""
    def enter_service(self, number: int, handle: int, /) -> bool:
        """Begin a GpuService's call on this thread. False if the context cannot be made current."""
    def leave_service(self) -> None: ...
    def is_in_service(self) -> bool: ...
    def end_service_call(self, began: int, keep: object) -> Any:
        """A Call that ends with this call's commands, and all that is on its stream."""
    def quiesce(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self, failure: NativeError, /) -> None: ...
    def idle_mark(self) -> int: ...
    def has_ended(self, own: bool, /) -> bool:
        """Whether all issued work, or this thread's, has ended and left this thread no failure."""
    def failures(self) -> tuple[list[tuple[int, int, NativeError]], int]:
        """Each unobserved failure with its sender and time, and how many more were forgotten."""
    def counts(self) -> tuple[int, int, int, int]:
        """Launches, those sent in chains, commands in flight, and live bytes."""
    def pin(self, nbytes: int, /) -> Pinned: ...
    def empty_cache(self) -> None: ...
    def await_foreign(self, streams: Sequence[int], /) -> None:
        """Wait, without the GIL, for other libraries' streams; 0 is all. It may find a fault."""
    def enter(self) -> bool: ...
    def leave(self) -> None: ...
    def trace(self, limit: int, /) -> None:
        """Time every command and record up to `limit` of them; 0 stops timing new ones."""
    def take_trace(self) -> tuple[list[tuple[str, int, int, int, int, int, int]], int]:
        """Rows of name, sender, stream, sent, issued, start and end; and how many were dropped."""
    def skip_waits(self) -> None:
        """Stop ordering streams, to show that a test notices."""

class Pinned:
    @property
    def address(self) -> int: ...

V = TypeVar("V", bound=View)

class DataType:
    def __init__(self, dtype: object, number: int, itemsize: int, category: int, /) -> None: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...

class View:
    """The base of Buffer."""

    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]
    _client: Client
    _context: Any
    _base: int
    _offset: int
    _nbytes: int
    _kind: int
    _kept: Any
    _block: int  # The same for all views of one allocation.
    _views: int  # How many buffers and loans have that, or 0 if it is not ours.
    _freed: bool
    _writable: bool
    def __getitem__(self, key: int | slice | tuple[int | slice, ...], /) -> Self: ...

def set_known(**objects: object) -> None:
    """Fill in `Known`, of frameworks/native/python_types.h."""

def as_shape(shape: int | Sequence[int]) -> tuple[int, ...]: ...
def data_type_of(dtype: object) -> DataType: ...
def view_part(whole: V, start: int, shape: tuple[int, ...], dtype: object = None) -> V: ...
def view_region(whole: V, /) -> V: ...
def view_reach(part: View, /) -> Any:
    """The bytes that a kernel which is given it may touch."""

def view_readonly(whole: V, /) -> V: ...
def views_alias(first: View, second: View, /) -> bool: ...
def view_free(view: View, /) -> None: ...
def view_spare(view: View, /) -> None:
    """Leave it unpoisoned when a command that would have written it fails."""

def view_list_variables(module: View, variables: Sequence[tuple[int, int]], /) -> None:
    """Give the address and size of each that a failed launch poisons, before any launch."""

def view_protect(view: View, /) -> None:
    """Refuse every write to its memory, before its first use."""

def view_expose(view: View, /) -> bool:
    """Note that the user has its address. True the first time."""

class ForeignArray:
    """Another library's array: see frameworks/native/frameworks.h."""

    device: tuple[int, int]
    @property
    def address(self) -> int: ...
    @staticmethod
    def from_attributes(
        device: tuple[int, int], address: int, dtype: object, shape: object, strides: object
    ) -> ForeignArray: ...
    @staticmethod
    def from_capsule(capsule: object, /) -> tuple[ForeignArray, object]:
        """With what keeps its memory."""
    def check(self, device: tuple[int, int], any_layout: bool, /) -> int: ...
    def set_source(self, library: int, stream: int, read_only: bool, /) -> None: ...

def portable_stream(stream: int | None) -> int:
    """A handle that means the same on any thread."""

def is_backward_thread() -> bool:
    """Whether this is one of the threads on which autograd runs other threads' backward passes."""

def identities(
    containers: list[Any], dicts: list[Any], keys: list[Any], tensors: list[Any], /
) -> bytes:
    """The ids of what the containers hold and the dicts have at the keys, and tensor addresses."""

def learn_tensors(tensor: type, parameter: type, exchange: object, /) -> None: ...
def learn_versions(increment: Callable[[tuple[Any]], object], /) -> None: ...
def learn_cupy_arrays(array: type, /) -> None: ...
def pack_number(category: int, size: int, value: object) -> bytes | str:
    """Its bytes, or the reason that it has none."""

class Step:
    """Holds its buffers' memory. Raises LaunchError if one has been freed."""

    def __init__(
        self,
        client: Client,
        kind: int,
        uses: Sequence[tuple[View, int]],
        count: int = 0,
        params: bytes | None = None,
        host: object = None,
        stages: bool = True,
        failure: NativeError | None = None,
    ) -> None: ...
    def make_loop(self, limit: int, flag: View, report: View, /) -> None:
        """Make a launch repeat. With no flag, give the report twice."""
    @property
    def staged(self) -> bool:
        """Whether an upload's source has already been copied."""
    @property
    def is_shared(self) -> bool:
        """Whether it uses memory that another library has."""

class Layout:
    def __init__(
        self,
        *,
        ctype: object,
        category: int,
        size: int,
        is_char: bool,
        is_const: bool,
        untracked: bool,
        element_size: int,
        element_alignment: int,
        count: int,
        members: Sequence[tuple[str, int, Layout]],
        takes: Callable[[Any], bool],
    ) -> None: ...

class TritonDispatcher:
    def __init__(
        self,
        client: Client,
        formals: Sequence[tuple[str, tuple[object, ...], bool, bool, bool]],
        globals: Sequence[tuple[dict[str, object], str, object]],
        any_layout: bool,
        /,
    ) -> None: ...
    def _launch_on(self, grid: object, /, *args: object, **constexprs: object) -> Call[None]: ...
    def _resolve(self, grid: object, /, *args: object, **constexprs: object) -> Any: ...
    def launch(
        self,
        *args: object,
        grid: int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]],
        **constexprs: object,
    ) -> Call[None]: ...

class Launcher:
    def __init__(
        self,
        module: View,
        writes_module: bool,
        reaches_anywhere: bool,
        any_layout: bool,
        name: str,
        function: int,
        parameters: Sequence[tuple[Layout, int, bool, bool, bool]],
        params_bytes: int,
        max_grid: Sequence[int],
        max_block: Sequence[int],
        fixed_cluster: Sequence[int],
        max_threads: int,
        max_shared_bytes: int,
        max_cluster: int,
        /,
    ) -> None: ...
    def _prepare(
        self,
        args: tuple[object, ...],
        grid: object,
        block: object,
        shared_bytes: object,
        cluster: object,
        cooperative: object,
        checked: bool,
    ) -> Step: ...
    def _check_geometry(self, *geometry: object) -> tuple[Any, Any, int, Any, bool]:
        """Given the five that `_prepare` takes, returns them with three sizes in each shape."""
    def _check_some(self, args: dict[int, object], shared_bytes: int, /) -> int:
        """Check arguments by index. Returns the shared memory needed with the tiles among them."""
    def launch(
        self,
        /,
        *args: object,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        cluster: int | Sequence[int] | None = None,
        cooperative: bool = False,
    ) -> Call[None]:
        """Check the launch, send it, and return its Call. A wrong one raises LaunchError."""

class Loan:
    """Another library's hold on a buffer."""

def lend(view: View, stream: int | None, earlier: Loan | None = None, /) -> Loan:
    """Return once that stream and the current ones wait for all earlier work on the buffer.

    With None, wait for that work here. 0 stands for no further stream. `earlier` is returned if it
    will do. Raises LaunchError if the buffer has been freed.
    """

def dlpack_offer(view: View, owner: object, code: int, /) -> Any: ...
def device_seconds(call: CallBase, /) -> float: ...
def planned_at(call: CallBase, /) -> int: ...
