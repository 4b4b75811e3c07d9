"""The environment calls that are running, so that a hung one can be reported long before `env.timeout`."""

import time
from typing import NamedTuple, Protocol


class SlowCall(NamedTuple):
    seconds: float
    task_id: str
    name: str


class ModelCalls(Protocol):
    """The model calls of an agent, which show that it makes progress."""

    last_reply_time: float

    @property
    def is_waiting(self) -> bool: ...


class CallMonitor:
    def __init__(self) -> None:
        self._running: dict[object, tuple[float, str, str, bool, ModelCalls | None]] = {}
        self._last_finish_time = 0.0

    def start_call(
        self, task_id: str, name: str, queues: bool = False, model_calls: ModelCalls | None = None
    ) -> object:
        """Record a call and return its key. If it `queues` for capacity, it is slow only while no others finish.

        Each of its `model_calls` counts as a call that finishes, and it is not slow while it waits for one.
        """
        self._running[key := object()] = time.monotonic(), task_id, name, queues, model_calls
        return key

    def finish_call(self, key: object) -> None:
        del self._running[key]
        self._last_finish_time = time.monotonic()

    def list_slow_calls(self, seconds: float) -> list[SlowCall]:
        """Return the calls that have run for `seconds` or more, newest first. This is thread-safe."""
        now, calls = time.monotonic(), self._running.copy().values()
        reply_times = [model_calls.last_reply_time for *_, model_calls in calls if model_calls]
        is_stalled = now - max([self._last_finish_time, *reply_times]) >= seconds
        # A call that blocks the event loop delays those that began before it, and no other can begin after it.
        return [
            SlowCall(now - start_time, task_id, name)
            for start_time, task_id, name, queues, model_calls in reversed(calls)
            if now - start_time >= seconds
            and (is_stalled or not queues)
            and not (model_calls and model_calls.is_waiting)
        ]
