"""A function as a job: one fork of the template for each rank, which `_rank.py` runs."""

from __future__ import annotations

import contextlib
import math
import select
import socket
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from ....actors import WorkerLostError
from ....actors.lowlevel import add_note
from ....actors.processes import running_time
from ....actors.wire import (
    LogRelay,
    Payload,
    SocketPair,
    load_outcome,
    log_settings,
    pack,
    receive_payload,
    send_payload,
)
from .._spec import JobRelay, RelayedFailure
from ._run import JobRun

if TYPE_CHECKING:
    from ....actors.processes import Child

_ENTRY = f"{__package__}._rank:main"
# After one rank fails the others are often stuck in a collective, and the caller is waiting.
_PEERS_GRACE = 0.5
# For a generator that is closed in the middle of a step to yield, so that its `finally` can run.
_STEP_PATIENCE = 3.0


class _Rank:
    """The parent's end of one process's socket.

    Attributes:
        state: What it said last: "", "started", "generator", "item", "closing" or "ended".
        value, error: Its latest item, or how it ended.
    """

    def __init__(
        self, child: Child, pair: SocketPair, name: str, device: str, relay: JobRelay | None
    ) -> None:
        self.child, self.socket, self.device = child, pair.socket, device
        self.state, self.is_open = "", True
        self.value: object = None
        self.error: BaseException | None = None
        self._pair, self._name, self._is_relayed = pair, name, relay is not None
        self._take_record = relay.on_record if relay else LogRelay(device).take
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)

    @property
    def is_lost(self) -> bool:
        """Whether its process died, in the function or in the threads and handlers after that."""
        has_succeeded = self.state == "ended" and self.child.status == 0
        return self.child.is_known_ended and self.error is None and not has_succeeded

    def send(self, payload: Payload) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # Its death is reported.
            send_payload(self.socket, payload)

    def take_value(self) -> object:
        value, self.value = self.value, None  # Its memory is the consumer's to release.
        return value

    def hang_up(self) -> None:
        """Make `check_cancelled` raise in it, close its generator, and let it exit."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def read(self, most: float) -> None:
        while self.is_open and (most := most - 1) >= 0 and self._poller.poll(0):
            if (message := receive_payload(self.socket)) is None:
                self.is_open = False
                return
            kind, payload, has_failed = message.load()
            if kind == "log":
                self._take_record(payload)
                continue
            self.state = kind
            if payload is None or self.error is not None:
                continue
            if self._is_relayed:
                self.value, self.error = payload, RelayedFailure(payload) if has_failed else None
            else:
                self.value, self.error = load_outcome(payload, self._name)


class FunctionRun(JobRun):
    _ranks: tuple[_Rank, ...] = ()
    _is_generator = False
    _step_deadline = math.inf

    def perform(self) -> Any:
        """For a generator, the result is one too, and the job's process lasts until that ends."""
        with contextlib.ExitStack() as unless_generator:
            unless_generator.callback(self._clean_up)
            since = running_time()
            self._start()
            self._send_work()
            self._await("started", "generator", "ended", since=since)
            self._await("generator", "ended")
            if self._ranks[0].state != "generator":
                return self._finish()
            self._is_generator, items = True, self._items()
            next(items)
            unless_generator.pop_all()
            return items

    def _request_children(self, port: int) -> None:
        spec, placement, self._ranks = self._spec, self._placement, ()
        inherited, count = spec.environment.variables, len(placement.devices)
        place = spec.environment._replace(variables=placement.with_share_of_cores(inherited, count))
        outputs = self.relay.outputs if self.relay else ()
        for rank, device in enumerate(placement.devices):
            variables = placement.variables(spec.number, port, rank)
            if spec.options.gpus is not None:
                variables |= placement.rank_variables(spec.number, rank, inherited)
            pair = SocketPair()
            self._resources.callback(pair.socket.close)
            with pair.far_end as end:
                child = self._template.fork(
                    _ENTRY, [end.fileno()], place, variables, as_job=True, outputs=outputs
                )
            self._children.append(child)
            self._ranks += (_Rank(child, pair, spec.name, str(device.id), self.relay),)

    def _send_work(self) -> None:
        spec, has_ranks = self._spec, self._spec.options.gpus is not None
        logs = self.relay.log_settings if self.relay else log_settings()
        setup = pack((spec.name, has_ranks, self._template.preload, logs), spec.name)
        for rank in self._ranks:
            rank.send(setup)
            rank.send(spec.work)

    def _items(self) -> Generator[Any, None, Any]:
        (rank,) = self._ranks
        try:
            yield None  # So that closing it before its first item still ends the process.
            while self._step(rank):
                yield rank.take_value()
            value = self._finish()
            if self._cancelled():
                raise self._cancellation()
            return value
        except GeneratorExit:
            self._last_check = running_time()
            self._finish()
            raise
        finally:
            self._clean_up()

    def _step(self, rank: _Rank) -> bool:
        self._last_check = running_time()  # Waiting for the consumer counts against no limit.
        rank.state = "generator"
        rank.send(pack(None, "a step"))
        self._await("item", "ended")
        is_wanted = not (self._is_stopping or self._cancelled())
        return is_wanted and rank.state == "item" and rank.error is None

    def _await(self, *states: str, since: float = math.inf) -> None:
        """Until every rank is in one of those states, or any has failed."""
        while not self._failed() and not all(rank.state in states for rank in self._ranks):
            if running_time() - since >= (limit := self._template.start_limit):
                raise TimeoutError(f"{self} was not ready within the start_limit of {limit:g} s")
            self._listen()

    def _listen(self) -> None:
        self._wait(rank.socket for rank in self._ranks if rank.is_open)
        for rank in self._ranks:
            rank.read(most=math.inf if rank.child.is_known_ended else 64)
            if self._is_stopping and (self._reason or self.interrupted):
                rank.hang_up()

    def _failed(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.error is not None or rank.is_lost]

    def _is_cancelled(self) -> bool:
        if not self._is_generator or not self._cancelled():
            return self._cancelled()
        self._ranks[0].hang_up()
        self._step_deadline = min(self._step_deadline, running_time() + _STEP_PATIENCE)
        return self._ranks[0].state == "generator" and running_time() >= self._step_deadline

    def _finish(self) -> object:
        """Let the ranks exit, once their threads have, and give the job's result."""
        culprit = self._stop_after_failure() if self._failed() else None
        for rank in self._ranks:
            rank.hang_up()
        while not all(child.is_known_ended for child in self._children):
            self._listen()
        self._await_leftovers()
        for rank in self._ranks:
            rank.read(most=math.inf)
        culprit = culprit or next(iter(self._failed()), None)
        self._raise_if_unfinished(None if culprit is None else self._error_of(culprit))
        if self._spec.options.gpus is None:
            return self._ranks[0].value
        return [rank.value for rank in self._ranks]

    def _stop_after_failure(self) -> _Rank:
        """Returns the rank that failed first."""
        # The ranks beside one that dies may report their broken connections before its own death
        # is known.
        at_work = [rank for rank in self._ranks if rank.state != "ended"]
        culprit = next((rank for rank in at_work if rank.child.is_exiting()), self._failed()[0])
        for rank in self._ranks:
            rank.hang_up()
        if self.interrupted:  # Its peers may be saving.
            self._begin_stop(self._children, self._grace, _PEERS_GRACE)
        elif len(self._ranks) > 1:
            self._begin_stop([rank.child for rank in at_work], _PEERS_GRACE)
        elif culprit.error is not None:  # Its threads may be waiting for the function for ever.
            self._begin_stop(self._children, _PEERS_GRACE, max(self._grace, _PEERS_GRACE))
        return culprit

    def _error_of(self, rank: _Rank) -> BaseException:
        has_ranks = self._spec.options.gpus is not None
        job = f"rank {self._ranks.index(rank)} of " * has_ranks + self._spec.name
        if rank.error is None:
            ended = rank.child.describe_end()
            return WorkerLostError(f"the process of {job} on {rank.device} {ended}")
        if has_ranks or rank.device != str(self._placement.inner_device(0)):
            add_note(rank.error, f"In {job}, on {rank.device}.")
        return rank.error
