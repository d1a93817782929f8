"""In a child: the generators that the parent iterates, and the tasks that advance them."""

from __future__ import annotations

import time
from typing import Any

from .._core._call import Call
from .._core._iteration import End
from .._core._task import INTERNAL, Task
from .._core._waits import ThreadState
from .._runtime._generators import ServiceGenerator
from ._child_answers import Answer

# One request's steps end at either limit. So a slow generator takes one step for each request,
# runs little ahead, and holds up other calls for no longer than that step.
_MOST_STEPS, _MOST_SECONDS = 16, 0.001


class Steps(Task):
    """Each step is a call on the service. The last one's item is the answer."""

    __slots__ = ("_answer", "_generator", "_key")
    reaches_flush = False

    def __init__(self, key: int, generator: ServiceGenerator, answer: Answer) -> None:
        super().__init__(generator._advance, blocking=False)
        self.name, self.context = generator._name, generator._context
        self._key, self._generator, self._answer = key, generator, answer

    def perform(self, me: ThreadState, observed: bool = True) -> tuple[Any, Call[Any] | None]:
        answer, left = self._answer, _MOST_STEPS
        until = time.monotonic() + _MOST_SECONDS
        try:
            while True:
                item, device_work = Task.perform(self, me)
                left -= 1
                if device_work is not None or type(item) is End or not left:
                    return item, device_work
                if time.monotonic() > until or answer._cancel_requested:
                    return item, None
                answer.give_item(item)
                del item
        finally:
            if self._generator._finished:
                answer.responder.generators.pop(self._key, None)

    def checked(self, value: object) -> object:
        return value


class Stop(Task):
    """It ends when the generator's `finally` does."""

    __slots__ = ("_generator",)

    def __init__(self, generator: ServiceGenerator, dropped: bool) -> None:
        super().__init__(generator.finish, role=INTERNAL, blocking=False)
        self._generator = generator
        generator._stopping = True
        generator._borrowed &= dropped

    def perform(self, me: ThreadState, observed: bool = True) -> tuple[Any, Call[Any] | None]:
        super().perform(me, observed)
        stopped = self._generator.stopped
        return (stopped.result(), None) if stopped._done() else (None, stopped)
