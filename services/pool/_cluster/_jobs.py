"""A job pool's cluster: which workers there are, what they are called, and their devices."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import math
import time
from typing import Any

from ....actors import DeviceNotFoundError, Error
from ....actors.lowlevel import notifier, text_of
from ...gpu._devices import find_device
from .._executors._base import DeviceConfig, Executor
from .._executors._cluster import PATIENCE, Cluster
from ._executor import RemoteExecutor
from ._link import Link
from ._messages import Greeting, SessionSettings

_OPENING_REFRESH = 0.02


class JobCluster(Cluster):
    """Each worker is a machine, and each device is named MACHINE/DEVICE.

    Attributes:
        variables: The names of those that every worker has had, or None before the first.
    """

    def __init__(
        self, client: Any, devices: list[Any], config: DeviceConfig, preload: list[str]
    ) -> None:
        import dask.config
        import dask.utils

        # What a string or None names depends on the machine, so each worker resolves those.
        named = [one if isinstance(one, str | None) else str(find_device(one)) for one in devices]
        super().__init__(client, [one or "cuda" for one in named])
        self.variables: set[str] | None = None
        self.is_opening = self._is_first = True
        self._config, self._preload = config, preload
        self._folder: str | None = None
        # After this long, Dask itself gives up a connection that does not answer.
        limit = dask.config.get("distributed.comm.timeouts.tcp") or "30s"
        self._patience = float(dask.utils.parse_timedelta(limit))
        self._links: dict[str, Link] = {}  # By address. Replaced, and never changed in place.
        self._executors: dict[str, RemoteExecutor] = {}  # By card, or else by name.
        self._awaited: set[Link] = set()
        self._reported: set[Link] = set()

    def refresh(self, out_of_use: list[str], is_wanted: bool) -> list[Executor]:
        try:
            self._see(list(self._list_workers(is_wanted)))
        except Exception:  # The scheduler is slow or has gone. The links go by their own clocks.
            self.next_refresh = time.monotonic() + _OPENING_REFRESH * 10
        links = self._links.values()
        # First, since a link may open at any instant, and must not be missed by what follows.
        opening = {link for link in links if link.offers is None and not link.is_lost}
        if self._is_first:  # The pool waits for one try at each worker that it found at first.
            opening = self._awaited = opening & (self._awaited or opening)
        is_opening = bool(opening)
        self._executors = {k: one for k, one in self._executors.items() if not one.check()}
        new = [executor for link in links for executor in self._new_executors(link)]
        machines = [one.machine for one in self._executors.values()]
        self.most_devices = max(map(machines.count, set(machines)), default=math.inf)
        if not (is_opening and self._is_first):
            self._report([link for link in links if link.refusal and link not in self._reported])
            self._is_first = False
        self.is_opening = is_opening
        if is_opening and self._is_first:
            self.next_refresh = time.monotonic() + _OPENING_REFRESH
        return list(new)

    def close(self) -> None:
        super().close()
        self._ask_all("end")
        for link in self._links.values():
            link.drop()

    def require_folder(self, folder: str) -> None:
        """Raise if a worker lacks it, and use no later one that does. Any thread may call it."""
        self._folder = folder
        for link, error in self._ask_all("check_folder", folder).items():
            raise _located(error, link)

    def _ask_all(self, verb: str, *args: object) -> dict[Link, BaseException]:
        """The errors, of those that answer soon."""
        links = [link for link in self._links.values() if link.offers and not link.is_silent]
        errors, deadline = {}, time.monotonic() + PATIENCE
        for link, asked in [(link, link.ask(verb, *args)) for link in links]:
            with contextlib.suppress(concurrent.futures.CancelledError, TimeoutError):
                if error := asked.exception(max(deadline - time.monotonic(), 0)):
                    errors[link] = error
        return errors

    def _see(self, addresses: list[str]) -> None:
        """A worker that has lost its session gets another, unless it has refused one."""
        links = {}
        for address, link in self._links.items():
            if address not in addresses:
                link.is_gone = True
            if not link.is_lost or (link.is_final and address in addresses):
                links[address] = link
        self._links = links
        for address in addresses:
            if address not in links:
                link = Link(self.client, address, self._patience, self._introduce)
                self._links = {**self._links, address: link}

    def _new_executors(self, link: Link) -> list[RemoteExecutor]:
        """Of workers that see the same GPU, only one has it at a time."""
        new = []
        for offer in () if link.is_lost else link.offers or ():
            if (key := offer.card or f"{link.name}/{offer.info.id}") not in self._executors:
                new.append(executor := RemoteExecutor(link, offer.info, self._config))
                self._executors[key] = executor
        return new

    def _report(self, refused: list[Link]) -> None:
        """As the pool opens, a refusal is its own. But a worker may lack GPUs that others have."""
        self._reported = {*self._links.values()}.intersection([*self._reported, *refused])
        names = {link.name for link in self._links.values()}
        strangers = [n for n in self.names if "/" in n and n.partition("/")[0] not in names]
        if self._is_first and strangers and names:
            known = ", ".join(sorted(names))
            words = f"no worker is that of {', '.join(strangers)}. They are {known}."
            if self._executors:
                notifier.warn(f"{words} Jobs go to the other devices, unless such a worker joins.")
            else:
                self.refusal = DeviceNotFoundError(words)
        for error in (_located(link.refusal, link) for link in refused if link.refusal):
            if self._is_first and not (self._executors and type(error) is DeviceNotFoundError):
                self.refusal = self.refusal or error
            else:
                notifier.warn(f"{text_of(error)} It gets no jobs.")

    async def _introduce(self, link: Link, greeting: Greeting) -> SessionSettings | None:
        name = greeting.host
        if greeting.name is not None:
            name = greeting.name if name in greeting.name else f"{name}-{greeting.name}"
        name = name.replace("/", "-").replace(",", "-")
        while other := self._live_link(name):
            if not other.is_gone:
                name += f"-{link.address.rpartition(':')[2].replace('/', '-')}"
            else:  # This one has probably taken its place.
                await asyncio.sleep(_OPENING_REFRESH)
        link.name, theirs = name, set(greeting.variables)
        devices = [one.removeprefix(f"{name}/") for one in self.names]
        if not (devices := [one for one in devices if "/" not in one]):
            return None
        self.variables = theirs if self.variables is None else self.variables & theirs
        config = self._config
        return SessionSettings(
            devices,
            config.slots,
            self._preload,
            config.start_limit,
            self._folder,
            self._patience,
        )

    def _live_link(self, name: str) -> Link | None:
        return next((k for k in self._links.values() if k.name == name and not k.is_lost), None)


def _located(error: BaseException, link: Link) -> BaseException:
    """A worker's refusal, with its name."""
    kinds = FileNotFoundError, DeviceNotFoundError, TimeoutError, ImportError, ValueError
    kind = next((kind for kind in kinds if isinstance(error, kind)), Error)
    named = kind(f"the Dask worker {link.name} cannot be used: {text_of(error)}")
    named.__cause__ = error.__cause__
    return named
