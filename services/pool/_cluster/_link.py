"""A pool's side of one session on a Dask worker.

Invariant: by the time that a link `is_lost`, its jobs are dead, so they may run again elsewhere.
Either the worker has said so; or its process has ended, and so its template has killed them; or
their lease has run out, which holds even for a worker that is frozen or cut off.
"""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import importlib
import math
import pickle
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ....actors import Error
from ....actors.wire import load_error
from ._messages import (
    OPERATION,
    SILENCE,
    THIS_RELEASE,
    Greeting,
    Obstacle,
    Offer,
    Renewal,
    SessionSettings,
    dumps,
)

_KNOCK_SECONDS = 1.0
_TIME_TO_KILL = 0.5
_RETRY_SECONDS = 0.2
_HANDLER = "gpuactors.services.worker._handler"  # It makes pools, so it is in a layer above.

Introduce = Callable[["Link", Greeting], Awaitable[SessionSettings | None]]


class Link:
    """Its coroutines run on the client's event loop. Any thread may use the rest.

    Args:
        introduce: Sets its `name`, and gives the session's settings; or None if it is to have none.

    Attributes:
        offers: None until the session is open.
        is_final: Whether another link to the worker would fare no better.
        refusal: If so, why; unless none of its devices is wanted.
        running: The keys of its attempts.
        ended: Those that the worker may forget.
        wanted_at: When a job was last seen to be waiting.
        is_gone: Whether the scheduler has dropped the worker.
    """

    def __init__(self, client: Any, address: str, patience: float, introduce: Introduce) -> None:
        self.address = self.name = address
        self.offers: list[Offer] | None = None
        self.is_final = False
        self.refusal: BaseException | None = None
        self.obstacles: dict[str, Obstacle] = {}
        self.running: set[int] = set()
        self.ended: collections.deque[int] = collections.deque()
        self.wanted_at, self.is_gone = -math.inf, False
        self._client, self._patience, self._token = client, patience, uuid.uuid4().hex
        self._there = importlib.import_module(_HANDLER)
        self._heard_at = time.monotonic()
        self._loss: str | None = None
        self._is_renewed = True  # Until some message cannot be delivered at all.
        self._tasks: set[concurrent.futures.Future[Any]] = set()
        self._begin(self._serve(introduce))

    @property
    def is_silent(self) -> bool:
        return self.is_gone or time.monotonic() > self._heard_at + SILENCE

    @property
    def is_lost(self) -> bool:
        return self.loss() is not None

    def loss(self) -> str | None:
        """What has become of the worker, once it is lost."""
        if self._loss is not None:
            return self._loss
        if self._client.status in ("closing", "closed"):
            self._lose("was cut off, as the scheduler had gone or its client been closed,")
        elif time.monotonic() > self._heard_at + self._patience + _TIME_TO_KILL:
            self._lose(f"was out of touch for {self._patience:g} s")
        return self._loss

    def ask(self, verb: str, *args: object) -> concurrent.futures.Future[Any]:
        """The future is cancelled once the link is found to be lost."""
        return self._begin(self._ask(verb, dumps(args, "the job, with its arguments,")))

    def drop(self) -> None:
        """For a pool that has no more use for it. If the worker is there, it notices."""
        self._lose("was given up")

    def _lose(self, words: str) -> None:
        self._loss = self._loss or words
        for task in self._tasks.copy():
            task.cancel()

    def _begin(self, coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        try:
            task = asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)
        except RuntimeError:  # The client's loop has closed.
            coroutine.close()
            task = concurrent.futures.Future()
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.is_lost:  # Read after the store, so that no task is left.
            task.cancel()
        return task

    async def _ask(self, verb: str, data: bytes) -> Any:
        message = {"op": OPERATION, "token": self._token, "verb": verb, "data": data}
        deadline = time.monotonic() + self._patience
        while not self.is_lost:
            try:
                reply = await self._scheduler.proxy(msg=message, worker=self.address)
            except Exception:  # A connection has broken, and the worker may be well.
                self._is_renewed &= time.monotonic() < deadline
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if reply is None:
                self._lose("left")
                break
            answer, error, self.obstacles = pickle.loads(reply)
            if error is not None:
                raise load_error(error)
            return answer
        raise asyncio.CancelledError

    async def _serve(self, introduce: Introduce) -> None:
        """The client's own connections need threads for names and for large messages.

        Those have gone by the time that a program which has ended waits for its jobs.
        """
        from distributed.comm import resolve_address
        from distributed.core import ConnectionPool

        options = {"connection_args": self._client.connection_args, "allow_offload": False}
        async with ConnectionPool(**options) as connections:
            with contextlib.suppress(OSError, AttributeError):  # The client may have closed.
                self._scheduler = connections(resolve_address(self._client.scheduler.address))
                await self._use_worker(introduce)
        self.drop()

    async def _use_worker(self, introduce: Introduce) -> None:
        try:
            greeting, presence = await self._greet(), await self._new_presence()
        except Error as error:
            self.refusal, self.is_final = error, True
        except Exception:  # It is leaving, or busy. If it stays, it gets another link.
            await asyncio.sleep(SILENCE)
        else:
            try:
                if (settings := await introduce(self, greeting)) is not None:
                    self._begin(self._watch_port())
                    await self._keep_open(settings, presence)
            except Exception as error:
                self.refusal = error
            self.is_final = True

    async def _greet(self) -> Greeting:
        advice = f"Install {THIS_RELEASE} there, and start the worker again."
        try:
            (fields,) = (await self._client.run(self._there.greet, workers=[self.address])).values()
        except OSError:
            raise
        except Exception as error:  # The scheduler passes on only the text of an ImportError.
            words = f"it has another release of gpuactors, or none: {error}. {advice}"
            raise Error(words) from None
        if fields[0] != THIS_RELEASE:
            raise Error(f"it has another release, {fields[0]}. {advice}")
        return Greeting(*fields)

    async def _new_presence(self) -> Any:
        there = {"workers": [self.address], "hash": False, "direct": False}
        return await self._client.scatter(0, timeout=_KNOCK_SECONDS, **there)

    async def _keep_open(self, settings: SessionSettings, presence: Any) -> None:
        try:
            since, stand_in = await self._ask("open", pickle.dumps([settings])), None
            self._heard_at = time.monotonic()
            while self._is_renewed:
                if self.running and (stand_in is None or stand_in.done()):
                    stand_in = self._stand_in()
                ended = [self.ended.popleft() for _ in range(len(self.ended))]
                is_wanted = time.monotonic() < self.wanted_at + SILENCE
                renewal = Renewal(since, presence.key, is_wanted, ended, self.offers is not None)
                since, offers, is_missed = await self._ask("renew", pickle.dumps([renewal]))
                self._heard_at, self.offers = time.monotonic(), self.offers or offers
                if is_missed:  # The client has had to connect again.
                    with contextlib.suppress(Exception):
                        presence = await self._new_presence()
            await asyncio.Event().wait()  # Until the lease has run out, which cancels this.
        finally:
            presence.release()

    def _stand_in(self) -> Any:
        with contextlib.suppress(Exception):  # The client may be closing.
            at = {"key": f"gpuactors-{uuid.uuid4().hex}", "workers": [self.address]}
            return self._client.submit(self._there.stand_in, self._token.encode(), **at)
        return None

    async def _watch_port(self) -> None:
        """That the scheduler has dropped a worker proves nothing. That its port has closed does."""
        if await self._knock() is not None:
            return  # Only the scheduler can reach it.
        while not (self.is_gone and "ConnectionRefusedError" in str(await self._knock())):
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(_TIME_TO_KILL)
        self._lose("left")

    async def _knock(self) -> BaseException | None:
        """Why the worker cannot be reached directly, if it cannot."""
        from distributed.comm import connect

        options = {"timeout": _RETRY_SECONDS if self.is_gone else _KNOCK_SECONDS}
        try:
            async with asyncio.timeout(2 * _KNOCK_SECONDS):
                connection = await connect(self.address, **options, **self._client.connection_args)
                await connection.close()
        except Exception as error:
            return error.__cause__ or error
        return None
