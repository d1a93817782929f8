"""A job pool that works for a pool elsewhere, for as long as it hears from that.

Each public coroutine is a verb. Its message comes again if the answer is lost, so each must bear
that.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

from ...actors.processes import Lease, boot_id
from ...actors.wire import dump_error
from ..pool._claims import Listing
from ..pool._cluster._messages import (
    SILENCE,
    AttemptProgress,
    AttemptWork,
    Obstacle,
    Offer,
    Renewal,
    SessionSettings,
)
from ..pool._control import JobControl
from ..pool._pool import Pool
from ._attempt import Attempt, check_folder, wait_for

_LOOK_SECONDS = 0.1
_RENEW_SECONDS = 0.5
_TURN_PATIENCE = 0.25  # After that the job may as well try another device.
_UNWANTED_SECONDS = 2.0


class Session:
    """`life` ends when its jobs and their template have gone."""

    _control: JobControl

    def __init__(self, worker: Any, earlier: list[Session], settings: SessionSettings) -> None:
        self.worker, self._settings = worker, settings
        self._lease = Lease(time.monotonic() + settings.patience)
        self._ending = asyncio.Event()
        self._attempts: dict[int, Attempt] = {}
        self._current: set[Attempt] = set()
        # Those that have no job, since their turn was slow to come. They keep the pool's place in
        # the machine's line for a GPU, and the next job with the same needs takes one over.
        self._in_line: list[Attempt] = []
        self._wanted_at = self._renewed_at = 0.0
        self._presence: str | None = None
        self._missed: str | None = None  # That key, once the scheduler has dropped it.
        self._opening = asyncio.ensure_future(self._open_after(earlier))
        self.life = asyncio.ensure_future(self._live())

    @property
    def is_over(self) -> bool:
        has_failed = self._is_open and self._control.failure is not None
        return self._ending.is_set() or self._lease.has_run_out or has_failed

    @property
    def has_jobs(self) -> bool:
        return bool(self._current)

    def obstacles(self) -> dict[str, Obstacle]:
        found: dict[str, Obstacle] = {}
        for attempt in self._in_line:
            holders = {} if attempt.has_turn else self._control.waiting_for(attempt.memory)
            for name in holders.keys() & attempt.devices:
                device = self._control.devices[name]
                is_busy = device.is_claimed or device.is_taken
                found[name] = Obstacle(holders[name], is_busy, device.others_memory)
        for name, device in self._control.devices.items() if self._is_open else ():
            if device.reason is not None:
                found[name] = Obstacle(fault=dump_error(device.reason, "on a Dask worker"))
        return found

    # Verbs.

    async def open(self, settings: SessionSettings) -> float:
        """The time here. Opening may take longer than a lease lasts, so it is not waited for."""
        return time.monotonic()

    async def renew(self, renewal: Renewal) -> tuple[float, list[Offer] | None, bool]:
        """The time here, its devices once it is open, and whether the presence has gone.

        It raises why it cannot open.
        """
        self._lease.renew(renewal.since + self._settings.patience)
        self._presence, self._renewed_at = renewal.presence, time.monotonic()
        for key in renewal.ended:
            if (attempt := self._attempts.pop(key, None)) is not None:
                self._drop(attempt)
        if renewal.is_wanted:
            self._wanted_at = time.monotonic()
        offers = None
        if renewal.has_offers:
            await wait_for(self._ending, _RENEW_SECONDS)
        elif (await asyncio.wait([self._opening], timeout=_RENEW_SECONDS))[0]:
            offers = self._opening.result()
        return time.monotonic(), offers, self._missed == renewal.presence

    async def take_turn(self, key: int, devices: tuple[str, ...], memory: int, waits: bool) -> bool:
        """Whether those devices are now held for that attempt, for a moment."""
        self._control.watch_gpus(waits)
        attempt = self._attempts.get(key) or self._attempt(devices, memory)
        self._attempts[key] = attempt
        if await attempt.await_turn(_TURN_PATIENCE):
            return True
        if self._attempts.pop(key, None) is attempt:
            self._current.discard(attempt)
            self._in_line.append(attempt)
            self._wanted_at = time.monotonic()
        return False

    async def follow(self, key: int, number: int, work: AttemptWork | None) -> AttemptProgress:
        """The attempt's progress of that number. The first comes with the work, and starts it."""
        attempt = self._attempts.get(key)
        if work is not None and not (attempt and attempt.has_work):
            needs = work.devices, work.spec.options.memory
            attempt = attempt or self._attempt(*needs)
            while not attempt.start(work, self.worker):
                self._drop(attempt)
                attempt = self._attempt(*needs)
            self._attempts[key] = attempt
        assert attempt is not None
        return await attempt.progress(number)

    async def cancel(self, key: int) -> bool:
        """False if this has come ahead of the work."""
        if (attempt := self._attempts.get(key)) is None or not attempt.has_work:
            return False
        attempt.cancel()
        return True

    async def send_signal(self, device: str, number: int, stops: bool) -> None:
        self._control.devices[device].executor.send_signal(number, stops)

    async def check_folder(self, folder: str) -> None:
        await asyncio.to_thread(check_folder, folder)

    async def end(self) -> None:
        self._ending.set()
        await asyncio.shield(self.life)

    # Its own.

    @property
    def _is_open(self) -> bool:
        return self._opening.done() and self._opening.exception() is None

    async def _open_after(self, earlier: list[Session]) -> list[Offer]:
        """A run that was killed may be resumed at once, so first let its jobs die."""
        while any((one._missed or one.is_over) and not one.life.done() for one in earlier):
            await asyncio.sleep(_LOOK_SECONDS)
        earlier.clear()
        return await asyncio.to_thread(self._open)

    def _open(self) -> list[Offer]:
        """On a thread."""
        settings = self._settings
        check_folder(settings.folder)
        pool: Pool[Any] = Pool(
            settings.devices,
            isolation="job",
            jobs_per_device=settings.slots,
            preload=settings.preload,
            start_limit=settings.start_limit,
        )
        control = self._control = JobControl(pool)
        control.bind(self._lease)
        control.watch_gpus(wait=False)
        boot, listing = boot_id(), Listing()
        infos = [one.executor.config.infos[name] for name, one in control.devices.items()]
        return [Offer(info, info.uuid and boot + listing.key(info.uuid)) for info in infos]

    def _attempt(self, devices: tuple[str, ...], memory: int) -> Attempt:
        found = None
        for other in [one for one in self._in_line if set(one.devices).intersection(devices)]:
            self._in_line.remove(other)
            if (other.devices, other.memory) == (devices, memory) and not (found or other.is_over):
                found = other
            else:
                other.close()
        self._current.add(found := found or Attempt(self._control, devices, memory))
        return found

    def _drop(self, attempt: Attempt) -> None:
        self._current.discard(attempt)
        attempt.close()

    async def _live(self) -> None:
        try:
            while not self.is_over and await self._has_pool():
                is_wanted = time.monotonic() < self._wanted_at + _UNWANTED_SECONDS
                for attempt in [one for one in self._in_line if one.is_over or not is_wanted]:
                    self._in_line.remove(attempt)
                    attempt.close()
                self._current -= {one for one in self._current if one.is_over and not one.has_work}
                await wait_for(self._ending, _LOOK_SECONDS)
        finally:
            self._ending.set()
            await asyncio.wait([self._opening])
            if self._is_open:
                self._control.kill()
                for attempt in *self._current, *self._in_line:
                    attempt.close()
                with contextlib.suppress(Exception):  # It has failed, and has killed its jobs.
                    await asyncio.to_thread(self._control.pool.close)
            self._lease.close()

    async def _has_pool(self) -> bool:
        """The scheduler learns of a client's death at once, and drops what only that wanted.

        It does the same when a connection breaks, but then the renewals go on.
        """
        if (key := self._presence) is None or key in self.worker.data:
            self._missed = None
        elif self._missed != key:  # Dask may only have moved it to another worker.
            places: dict[str, Any] = {}
            with contextlib.suppress(OSError):
                places = await self.worker.scheduler.who_has(keys=[key])
            self._missed = None if places.get(key) else key
        return not self._missed or time.monotonic() < self._renewed_at + SILENCE
