"""What a parent and its child say to each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._ids import DeviceId
from ..processes._imports import Environment
from ..wire._codec import Blueprint
from ..wire._descriptors import Descriptor
from ..wire._logs import LogSettings
from ..wire._payload import Payload

MOST_BATCHED_FUNCTIONS = 128
"""That a broker or its client remembers. One that comes back later only starts a new batch."""


class Op:
    """What a packet is. Plain numbers, since an enum is slow to look up."""

    # Requests. Their numbers are a row of the marks, an epoch, a thread and a generator's key.
    CALL = 1  # It runs inside the setup's `wrap`, if that has one.
    BATCH = 2  # Its payload is a list of each item's row and call.
    EXCLUSIVE = 3
    BEGIN = 4  # A generator's first step, with the call that makes it.
    STEP = 5
    STEPS = 6  # A step, and a few more if they are short.
    # Those from here on do not count among the service's calls.
    STOP = 7  # Close a generator. Its payload says whether only to drop it.
    FLUSH = 8
    CLOSE = 9  # Its payload says whether the service's `close` is to run.
    REPLACE = 10  # For a broker.
    # Answers. Their numbers are how many nanoseconds the call ran, the device's peak bytes, and the
    # size of a batch. Each is -1, or for the size 0, if there is none.
    OUTCOME = 20
    KEPT = 21  # The call returned a generator, whose key is the request's serial.
    ROWS = 22  # Items' rows and outcomes. A call that has none did not start, and never will.
    SOME_ROWS = 23  # The same, with more to come.
    ISSUED = 24  # The function has returned, and only its device work is left.
    ITEM = 25  # The outcome of a step, after which the request runs another.
    # Notices, which have no serial.
    BUILT = 30  # With the outcome of `utilities`.
    LOST = 31  # With the build's failure, or the device's fault.
    CLOSING = 32  # The service has been closed from inside the child.
    LOG = 33
    STATE = 34  # From a broker, in place of BUILT, and again at each change.


class Sharing(NamedTuple):
    """What a broker needs to supervise the service as its client would have.

    Attributes:
        options: For its entry, and `template` for `make_template`.
        known_args: Those that the service was first built with, and those of its last replacement.
    """

    class_name: str
    options: dict[str, Any]
    template: tuple[list[str], list[str], float | None]
    environment: Environment
    modules: dict[str, str | None]
    known_args: tuple[Payload, ...]


class Setup(NamedTuple):
    """What each child is sent first. Most of it is `start_supervisor`'s arguments."""

    logs: LogSettings
    threads: int
    device: DeviceId
    service: Blueprint
    build: Callable[..., Any]
    wrap: Callable[..., Any] | None
    sharing: Sharing | None
    is_first_class: bool = True  # So that callers have gathered batches by its own keys and costs.

    def changed(self, change: Blueprint) -> Setup:
        service = change.over(self.service)
        is_first = self.is_first_class and service.service is self.service.service
        return self._replace(service=service, is_first_class=is_first)


class State(NamedTuple):
    """The marks and the client's `rows` of them; then the fields of the broker's `Supervisor`."""

    marks: Descriptor
    rows: range
    setup: Setup | None
    utilities: Payload | None
    pid: int | None
    restarts: int
    cause: Payload | None
    why_over: str | None


class WithCast(NamedTuple):
    """Stands for the function of a call on a `seen_as` handle."""

    fn: Callable[..., Any]
    cast: Callable[[Any], Any]


served: list[Any] = []
"""In a child, its service's entry."""
