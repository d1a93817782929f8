"""What a pool asks of a cluster, whose devices come and go."""

from __future__ import annotations

import abc
import math
import time
from typing import Any

from ....actors import ClosedError
from ....actors.lowlevel import exit_hooks
from ._base import Executor

REFRESH_SECONDS = 0.5
"""How often to ask which workers there are."""
PATIENCE = 5.0
"""For the scheduler to say."""


class Cluster(abc.ABC):
    """Only the dispatcher's thread refreshes and closes it.

    Attributes:
        names: The devices that were asked for.
        is_opening: Whether a worker is about to offer devices.
        refusal: Why the pool cannot open, if it cannot.
        most_devices: That any one worker has.
    """

    def __init__(self, client: Any, devices: list[Any]) -> None:
        if client.asynchronous:
            raise ValueError("a pool needs a Client made without asynchronous=True")
        if client.status != "running":
            raise ClosedError(f"the Dask client is {client.status}. Connect a new one.")
        exit_hooks.come_first()  # Dask's own exit handlers close the client.
        self.client, self.names = client, list(map(str, devices))
        self.next_refresh, self.is_opening, self.most_devices = 0.0, False, math.inf
        self.refusal: BaseException | None = None
        self._demand: Any = None

    @property
    def is_closed(self) -> bool:
        return bool(self.client.status in ("closing", "closed"))

    @abc.abstractmethod
    def refresh(self, out_of_use: list[str], is_wanted: bool) -> list[Executor]:
        """Tell the executors whose workers have left, and return those of new workers."""

    def close(self) -> None:
        """After its executors have been closed."""
        self._demand = None

    def _list_workers(self, is_wanted: bool) -> dict[str, int]:
        """The number of threads at each address. It raises if the scheduler does not say.

        If another worker `is_wanted`, a task is left waiting, which an adaptive cluster with no
        worker answers by starting one.
        """
        self.next_refresh = time.monotonic() + REFRESH_SECONDS
        if self.is_closed:
            return {}
        threads: dict[str, int] = self.client.nthreads(callback_timeout=PATIENCE)
        self._demand = self.client.submit(int) if is_wanted else None
        return threads
