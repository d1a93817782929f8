"""The channel kind: a service that lives on its stage's runner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._core._call import Call
from .._core._functions import nothing
from .._core._task import CALL, EXCLUSIVE, Task
from .._core._waits import ThreadState, deadline_after, this_thread, time_left
from .._errors import DeadlockError
from .._ids import ServiceId
from .._service import Stage
from ._device import Device
from ._entry import ServiceEntry
from ._runner import Runner


class ChannelEntry(ServiceEntry):
    def __init__(self, device: Device[ServiceEntry], service_id: ServiceId) -> None:
        super().__init__(device, service_id)
        self.runner = self._runner_of(self.stage)

    def _runner_of(self, stage: Stage) -> Runner:
        return self.device.runner(stage, stage.value, Task.run)

    def runs_inline(self, task: Task) -> bool:
        me = task.sender
        if me.runner is not self.runner:
            if me.runner is not None and task.blocking and task.role is CALL:
                self._refuse_upstream_wait(me)
            return False
        if task.blocking or me.task is None:
            return task.blocking
        for enclosing in me.task.enclosing():
            if enclosing.role is EXCLUSIVE:
                break
            if enclosing.entry is self:
                return False  # The service is in the middle of a call, and expects no other.
        return True

    def send(self, task: Task, timeout: float | None) -> None:
        task.entry = self
        if task.offer(self.runner, self.runner.mailbox, self.state):
            return
        me = task.sender
        if task.role is EXCLUSIVE and self.stage is Stage.UPSTREAM:
            self._send_downstream(task, timeout)
        elif self.runs_inline(task):
            self.admit(me)
            task.run(me)
        elif (admission := self.post(task.call, task, me)) is not None:
            self.runner.await_room(admission, timeout, task.name)

    def offer(self, task: Task) -> bool:
        task.entry = self
        return task.offer(self.runner, self.runner.mailbox, self.state)

    def send_command(self, call: Call[Any], inline: Callable[[Call[Any]], None]) -> None:
        me = this_thread()
        if me.runner is self.runner:
            self.admit(me)
            inline(call)
        elif (admission := self.post(call, None, me)) is not None:
            self.runner.await_room(admission, None)

    def flush(self, timeout: float | None) -> None:
        self._refuse_upstream_wait(this_thread())
        self.run_internal(nothing, timeout, "flush_queue")

    def _send_downstream(self, task: Task, timeout: float | None) -> None:
        me, downstream = task.sender, self._runner_of(Stage.DOWNSTREAM)
        if me.runner is downstream:
            self.admit(me)
            task.run(me)
            return
        deadline = deadline_after(timeout)
        self.flush(timeout)
        downstream.start()
        if (admission := self.post(task.call, task, me, downstream)) is not None:
            downstream.await_room(admission, time_left(deadline), task.name)

    def _refuse_upstream_wait(self, me: ThreadState) -> None:
        downstream = self.device.runners.get(Stage.DOWNSTREAM)
        if self.stage is Stage.UPSTREAM and downstream is not None and me.runner is downstream:
            raise DeadlockError(
                f"{me}, which is downstream, would wait for {self}, which is upstream and may be "
                "waiting for it. Use submit or spawn."
            )
