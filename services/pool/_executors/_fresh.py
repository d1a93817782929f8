"""Jobs that each get new processes, forked from a template."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable
from types import GeneratorType

from ....actors import DeviceId
from ...cuda._usage import PeakMemory
from ...gpu._devices import DeviceInfo, device_info, visibility_variables
from .._fresh._kept import KeptRun
from .._fresh._others import OthersWork
from .._fresh._run import CommandRun, JobRun, prepare_template
from .._job import Job
from .._spec import Program
from ._base import FINISHED, INTERRUPTED, TIMED_OUT, YIELDS, Attempt, DeviceConfig, Executor


class FreshExecutor(Executor):
    """Runs each job whose first device this is."""

    summary = "a process for each job"
    kills = is_fresh = True
    info: DeviceInfo
    others: OthersWork | None

    def __init__(self, device_id: DeviceId, config: DeviceConfig) -> None:
        super().__init__(device_id, config)
        assert config.template is not None
        self._template = config.template
        # By slot. A run lives as long as its attempt, or the generator that it made.
        self._runs: dict[int, weakref.ref[JobRun]] = {}
        self._stop_signal: int | None = None
        self._killed = False

    def open(self) -> None:
        self._template.retain()
        self.info = self.config.infos[self.name] = device_info(self.device_id)
        self.memory = self.info.memory
        visibility_variables([self.info])  # The first time is slow.
        prepare_template(self._template, self.info, self.config.width, lambda: not self._killed)

    def watch_others(self) -> str | None:
        if self.info.uuid is None:
            return None
        others = OthersWork(self.info)
        others.refresh(time.monotonic(), False, 0, -1)
        self.others = others
        return others.blind

    def attempt(self, job: Job, slot: int) -> Attempt:
        spec, job.status = job.spec, None
        assert spec is not None
        kind: Callable[..., JobRun] = CommandRun
        if job.keeping is not None:
            claim = () if job.claim is None else job.claim.descriptors
            kind = functools.partial(KeptRun, keeping=job.keeping, claim=claim)
        elif not isinstance(spec.work, Program):
            from .._fresh._function import FunctionRun as kind  # Commands do without cloudpickle.
        run = kind(
            spec,
            [self.config.infos[device.name] for device in job.devices],
            self._template,
            slots=self.config.width,
            cancelled=lambda: job.call._cancel_requested or self._killed,
            claimed={} if job.claim is None else job.claim.variables,
        )
        run.relay = job.relay
        if type(run) is CommandRun:
            run.claim = job.claim
        elif job.keeping is not None and job.keeping.cards:
            job.peak = run.peak = PeakMemory(job.keeping.cards)
        self._runs[slot] = weakref.ref(run)
        if self._stop_signal is not None:  # Read after the store, so that no stop is missed.
            run.stop(self._stop_signal)
        try:
            value = run.perform()
        except BaseException as error:
            ending = INTERRUPTED if run.interrupted else TIMED_OUT if run.timed_out else FINISHED
            return None, error, ending
        finally:
            job.status = run.status
        return value, None, YIELDS if type(value) is GeneratorType else FINISHED

    def fault(self) -> BaseException | None:
        return None if self.others is None else self.others.lost

    def send_signal(self, number: int, stops: bool) -> None:
        if stops:
            self._stop_signal = number
        for run in self._live_runs():
            (run.stop if stops else run.send_signal)(number)

    def kill(self) -> None:
        self._killed = True
        for run in self._live_runs():
            run.kill()

    def close(self) -> None:
        self._template.release()

    def _live_runs(self) -> list[JobRun]:
        return [run for ref in self._runs.copy().values() if (run := ref()) is not None]
