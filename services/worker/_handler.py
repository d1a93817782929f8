"""The handler of pools' messages. It runs on the worker's event loop."""

from __future__ import annotations

import asyncio
import os
import pickle
import time
from typing import Any

from ...actors.wire import dump_error
from ..pool._cluster._messages import OPERATION, THIS_RELEASE, Greeting
from ._session import Session

_sessions: dict[str, Session] = {}  # By token. A process may hold several workers.


class _Extension:
    """The worker calls `close` as it closes."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._is_closed = worker, False

    async def handle(self, token: str, verb: str, data: bytes) -> bytes | None:
        """The answer or the error, and the obstacles. None once the session's jobs are all dead."""
        answer, error, session = None, None, _sessions.get(token)
        if session is None and verb == "open" and not self._is_closed:
            earlier = [one for one in _sessions.values() if one.worker is self._worker]
            session = _sessions[token] = Session(self._worker, earlier, *pickle.loads(data))
            session.life.add_done_callback(lambda _: _sessions.pop(token))
        if session is None:
            return None
        try:
            if not session.is_over:
                answer = await getattr(session, verb)(*pickle.loads(data))
        except Exception as failure:
            error = dump_error(failure, "on a Dask worker")
        if session.is_over:  # Its jobs have not ended of themselves, whatever they say.
            await session.end()
            return None
        return pickle.dumps((answer, error, session.obstacles()))

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(s.end() for s in _sessions.values() if s.worker is self._worker))


def greet(dask_worker: Any) -> tuple[Any, ...]:
    """Install the handler, and give the fields of a `Greeting`."""
    extension = dask_worker.extensions.setdefault(OPERATION, _Extension(dask_worker))
    dask_worker.handlers[OPERATION] = extension.handle
    name = None if dask_worker.name == dask_worker.address else str(dask_worker.name)
    return tuple(Greeting(THIS_RELEASE, os.uname().nodename, name, list(os.environ)))


def stand_in(token: bytes) -> None:
    """A Dask task that lasts while the session has jobs, so that its worker does not look idle."""
    import distributed

    distributed.secede()  # So that it takes no thread from other tasks.
    while (session := _sessions.get(token.decode())) is not None and session.has_jobs:
        time.sleep(1)
