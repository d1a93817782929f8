"""A pool's side of one session on a Dask worker.

Invariant: by the time that a link `is_lost`, its jobs are dead, so they may run again elsewhere.
Either the worker has said so; or it was alive until the scheduler saw it go, and so its template
has killed them; or their lease has run out, which holds even for a worker that is frozen or cut
off.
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
from ._messages import OPERATION, THIS_RELEASE, Greeting, Obstacle, Offer, Settings, dumps

_SILENCE = 3.0  # After that a worker may be frozen or cut off. It answers twice a second.
_TIME_TO_KILL = 0.5
_RETRY_SECONDS = 0.2
_HANDLER = "gpuactors.services.worker._handler"  # It makes pools, so it is in a layer above.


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
        gone_at: When the scheduler first left the worker out.
    """

    def __init__(
        self,
        client: Any,
        address: str,
        patience: float,
        introduce: Callable[[Link, Greeting, str], Awaitable[Settings | None]],
    ) -> None:
        self.address = self.name = address
        self.offers: list[Offer] | None = None
        self.is_final = False
        self.refusal: BaseException | None = None
        self.obstacles: dict[str, Obstacle] = {}
        self.running: set[int] = set()
        self.ended: collections.deque[int] = collections.deque()
        self.wanted_at, self.gone_at = -math.inf, math.inf
        self._client, self._patience, self._token = client, patience, uuid.uuid4().hex
        self._there = importlib.import_module(_HANDLER)
        self._heard_at = time.monotonic()
        self._loss: str | None = None
        self._tasks: set[concurrent.futures.Future[Any]] = set()
        self._presence: Any = None  # See `Settings`.
        self._begin(self._serve(introduce))

    @property
    def is_silent(self) -> bool:
        return self.gone_at < math.inf or time.monotonic() > self._heard_at + _SILENCE

    @property
    def is_lost(self) -> bool:
        return self.loss() is not None

    def loss(self) -> str | None:
        """What has become of the worker, once it is lost."""
        now, heard_at = time.monotonic() - _TIME_TO_KILL, self._heard_at
        if self._loss is not None:
            return self._loss
        if self._client.status in ("closing", "closed"):
            self._lose("was cut off, as the Dask client had closed,")
        elif now > self.gone_at < heard_at + _SILENCE:
            self._lose("left")
        elif now > heard_at + self._patience:
            self._lose(f"was out of touch for {self._patience:g} s")
        return self._loss

    def ask(self, verb: str, *args: object) -> concurrent.futures.Future[Any]:
        """The future is cancelled once the link is found to be lost."""
        return self._begin(self._ask(verb, dumps(args, "the job, with its arguments,")))

    def drop(self) -> None:
        """For a pool that has no more use for it. If the worker is there, it notices."""
        self._lose("was given up")

    def _lose(self, words: str) -> None:
        self._loss, self._presence = self._loss or words, None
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
        while not self.is_lost:
            try:
                reply = await self._client.scheduler.proxy(msg=message, worker=self.address)
            except Exception:  # A connection has broken, and the worker may be well.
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

    async def _serve(
        self, introduce: Callable[[Link, Greeting, str], Awaitable[Settings | None]]
    ) -> None:
        try:
            greeting = await self._greet()
            there = {"workers": [self.address], "hash": False, "direct": False}
            self._presence = await self._client.scatter(0, **there)
            key = self._presence.key
        except Error as error:
            self.refusal, self.is_final = error, True
        except Exception:  # It is leaving, or busy. If it stays, it gets another link.
            await asyncio.sleep(_SILENCE)
        else:
            try:
                if (settings := await introduce(self, greeting, key)) is not None:
                    await self._keep_open(settings)
            except Exception as error:
                self.refusal = error
            self.is_final = True
        self.drop()

    async def _greet(self) -> Greeting:
        advice = f"Install {THIS_RELEASE} there, and start the worker again."
        try:
            (fields,) = (await self._client.run(self._there.greet, workers=[self.address])).values()
        except OSError:
            raise
        except Exception as error:  # The scheduler passes on only the text of an ImportError.
            raise Error(
                f"it has another release of gpuactors, or none: {error}. {advice}"
            ) from None
        if fields[0] != THIS_RELEASE:
            raise Error(f"it has another release, {fields[0]}. {advice}")
        return Greeting(*fields)

    async def _keep_open(self, settings: Settings) -> None:
        since, stand_in = await self._ask("open", pickle.dumps([settings])), None
        while True:
            self._heard_at = now = time.monotonic()
            if self.gone_at < math.inf:
                await asyncio.sleep(math.inf)  # Its lease must run out. Being lost cancels this.
            if self.running and (stand_in is None or stand_in.done()):
                stand_in = self._stand_in()
            ended = [self.ended.popleft() for _ in range(len(self.ended))]
            request = since, now < self.wanted_at + _SILENCE, ended, self.offers is not None
            since, offers = await self._ask("renew", pickle.dumps(request))
            self.offers = self.offers or offers

    def _stand_in(self) -> Any:
        with contextlib.suppress(Exception):  # The client may be closing.
            at = {"key": f"gpuactors-{uuid.uuid4().hex}", "workers": [self.address]}
            return self._client.submit(self._there.stand_in, self._token.encode(), **at)
        return None
