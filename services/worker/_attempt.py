"""One attempt at a job, from its wait for a GPU to the last of its output."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import os
import pickle
import sys
from typing import Any

import attrs

from gpuactors._native import CallBase

from ...actors import CancelledError
from ...actors.wire import dump_error
from ..pool._cluster._messages import AttemptEnd, AttemptProgress, AttemptWork, dumps
from ..pool._control import JobControl
from ..pool._events import JobEnded, JobStarted
from ..pool._executors._base import FINISHED, INTERRUPTED, NOT_BEGUN, TIMED_OUT
from ..pool._spec import Environment, JobOptions, JobRelay, JobSpec, Program, RelayedFailure

_UNUSED_SECONDS = 2.0  # For which devices are held for work that does not come.
_GATHER_SECONDS, _MOST_GATHERINGS = 0.25, 8
_MOST_BYTES = 4 << 20  # Of output that the pool has not had. With more, the job waits.
_RESULTS = {"timed_out": TIMED_OUT, "interrupted": INTERRUPTED}
_SET_BY_NANNY = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"  # To 1.
_numbers = itertools.count(1)


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def check_folder(folder: str | None) -> None:
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(
            f"{os.uname().nodename} has no folder {folder}. Jobs run in a folder of the same path "
            "on every worker: share it or copy it there."
        )


class Attempt:
    """A job of the worker's pool, which gets its devices first and may get its work later."""

    def __init__(self, control: JobControl, devices: tuple[str, ...], memory: int) -> None:
        self.devices, self.memory = devices, memory
        self.has_turn = self.has_work = False
        self._loop = asyncio.get_running_loop()
        self._given = CallBase()  # Whoever settles it first decides whether the work runs.
        self._turn_or_end, self._has_news = asyncio.Event(), asyncio.Event()
        self._pipes: dict[int, bytearray] = {}  # By the descriptor to read.
        self._outputs: list[int] = []
        self._records: collections.deque[Any] = collections.deque()
        self._ended: JobEnded | None = None
        self._has_begun = self._is_done = self._is_closed = False
        self._latest: tuple[int, asyncio.Task[AttemptProgress]] | None = None
        # A job that asks for its device counts for nothing against that device's health here.
        pin = devices[0] if len(devices) == 1 else None
        options = JobOptions(gpus=len(devices), memory=memory, device=pin)
        nowhere = Environment({}, None, ())
        spec = JobSpec(
            name="a turn", number=next(_numbers), work=None, options=options, environment=nowhere
        )
        job = self._job = control.job(spec, self._hear)
        job.returns_to = tuple(control.devices[name] for name in devices)
        job.only_result_for = "a cluster"
        job.on_end = lambda _: self._post(self._finish)
        control.send(job)

    @property
    def is_over(self) -> bool:
        return self._is_done or (self._given._done() and not self.has_work)

    async def await_turn(self, seconds: float) -> bool:
        await wait_for(self._turn_or_end, seconds)
        return self.has_turn and not self.is_over

    def start(self, work: AttemptWork, worker: Any) -> bool:
        """False if it has given up its turn already."""
        spec, variables = work.spec, dict(os.environ)
        for name in _SET_BY_NANNY if worker.nanny else ():
            if variables.get(name) == "1":
                del variables[name]
        path = tuple(dict.fromkeys([*spec.environment.path, *map(str, sys.path)]))
        spec = attrs.evolve(spec, environment=Environment(variables, spec.environment.folder, path))
        for _ in range(1 if isinstance(spec.work, Program) and spec.work.log else 2):
            source, sink = os.pipe()
            self._outputs.append(sink)
            self._pipes[source] = bytearray()
            os.set_blocking(source, False)
            self._loop.add_reader(source, self._read, source)
        relay = JobRelay(
            outputs=self._outputs, log_settings=work.log_settings, on_record=self._records.append
        )
        self.has_work = self._given._settle((spec, relay), None)
        return self.has_work

    async def progress(self, number: int) -> AttemptProgress:
        """The same again, unless the number is a new one."""
        if self._latest is None or number > self._latest[0]:
            self._latest = number, self._loop.create_task(self._gather())
        return await asyncio.shield(self._latest[1])

    def cancel(self) -> None:
        self._job.call.cancel()

    def close(self) -> None:
        """Nothing more will be asked of it."""
        self._is_closed = True
        self._given._settle(None, None)
        if self._is_done:
            self._close_pipes()
        else:
            self.cancel()

    def _hear(self, event: JobStarted | JobEnded) -> None:
        """On the job's thread, which has the devices."""
        if isinstance(event, JobEnded):
            self._ended = event
            return
        if not self._given._done():
            self.has_turn = True
            self._post(self._turn_or_end.set)
            self._given._wait(_UNUSED_SECONDS)
            self._given._settle(None, None)
        if self._given._value is None:
            self.cancel()
            raise CancelledError("no work came")
        self._has_begun, (spec, self._job.relay) = True, self._given._value
        self._job.spec, self._job.name = spec, spec.name
        check_folder(spec.environment.folder)  # Here, since a network's file system may stall.

    def _post(self, action: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(action)

    def _finish(self) -> None:
        self._is_done = True
        self._job.call.exception()  # Or it would be logged here.
        self._turn_or_end.set()
        self._has_news.set()
        if self._is_closed:
            self._close_pipes()

    def _read(self, source: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._pipes[source] += os.read(source, _MOST_BYTES)
        if len(self._pipes[source]) >= _MOST_BYTES:
            self._loop.remove_reader(source)
            self._has_news.set()

    async def _gather(self) -> AttemptProgress:
        for _ in range(_MOST_GATHERINGS):
            await wait_for(self._has_news, _GATHER_SECONDS)
            if self._is_done or self._records or any(self._pipes.values()):
                break
        outputs = []
        for source, data in self._pipes.items():
            self._read(source)
            outputs.append(bytes(data))
            data.clear()
            self._loop.add_reader(source, self._read, source)
        records = [self._records.popleft() for _ in range(len(self._records))]
        if not self._is_done:
            self._has_news.clear()
            return AttemptProgress(outputs, records, None)
        self._close_pipes()
        return AttemptProgress(outputs, records, self._end())

    def _end(self) -> AttemptEnd:
        call, ended = self._job.call, self._ended
        value, error = call._value, call.exception()
        if type(error) is RelayedFailure:
            value, error = error, None
        try:
            outcome = dumps((value, error and dump_error(error, "on its worker")), "the result")
        except Exception as failure:  # It may hold a descriptor, which cannot leave this machine.
            outcome = pickle.dumps((None, dump_error(failure, "on its worker")))
        if ended is None:
            result = FINISHED if self._has_begun else NOT_BEGUN
            return AttemptEnd(INTERRUPTED if call._cancel_requested else result, None, outcome)
        return AttemptEnd(_RESULTS.get(ended.outcome, FINISHED), ended.status, outcome)

    def _close_pipes(self) -> None:
        while self._pipes:
            self._loop.remove_reader(source := self._pipes.popitem()[0])
            os.close(source)
        while self._outputs:
            os.close(self._outputs.pop())
