"""Many short calls of plugins, at a low cost for each and without blocking the event loop.

Calls that become ready together share one thread. If that thread blocks, more are added until no call waits. A
plugin that installs a signal handler, which only a main thread may do, is detected and runs in subprocesses instead.
"""

import asyncio
import functools
import inspect
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from envs.errors import RolloutError
from envs.support.plugins import PLUGIN_EXECUTOR, Plugin

_MAX_SHARED_THREAD_SECONDS = 0.02
_MAX_PROCESS_COUNT = 8
_MONITORING_TOOL_ID = 4  # Python assigns no purpose to the ids 3 and 4.

_running_plugin: ContextVar[Plugin | None] = ContextVar("running_plugin", default=None)


@dataclass(slots=True)
class PluginCall:
    plugin: Plugin
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    logged_values: dict[str, Any] = field(default_factory=dict)
    """A dict that a callback among the arguments may write to. It is copied back from a subprocess."""
    result: Any = None
    error: BaseException | None = None

    def run(self) -> None:
        _running_plugin.set(self.plugin)
        try:
            self.result = self.plugin.value(*self.arguments, **self.keywords)
        except BaseException as error:
            self.error = error


class _Waiter(NamedTuple):
    future: asyncio.Future[None]
    remaining_counts: Iterator[int]
    """Yields, for each call that finishes, the number of calls that have not."""

    def wake_task(self) -> None:
        if not self.future.cancelled():
            self.future.set_result(None)


type _Batch = deque[tuple[PluginCall, _Waiter]]
_open_batches: dict[asyncio.AbstractEventLoop, _Batch] = {}


async def run_calls(calls: Sequence[PluginCall]) -> None:
    """Run `calls` concurrently. Each then has its `result`, or its `error` with the traceback."""
    _detect_signal_handlers()
    loop = asyncio.get_running_loop()
    if threaded_calls := [call for call in calls if not call.plugin.needs_main_thread]:
        if (batch := _open_batches.get(loop)) is None:
            batch = _open_batches[loop] = deque()
            loop.call_soon(_start_batch, loop)
        waiter = _Waiter(loop.create_future(), reversed(range(len(threaded_calls))))
        batch.extend([(call, waiter) for call in threaded_calls])
        await waiter.future
    if unfinished := [call for call in calls if call.plugin.needs_main_thread or hasattr(call.result, "__await__")]:
        await asyncio.gather(*map(_finish_call, unfinished))


def _start_batch(loop: asyncio.AbstractEventLoop) -> None:
    batch = _open_batches.pop(loop)

    def drain_batch() -> None:
        with suppress(IndexError, RuntimeError):  # The batch is empty, or the event loop is closed.
            while True:
                call, waiter = batch.popleft()
                if not waiter.future.cancelled():
                    call.run()
                    if not next(waiter.remaining_counts):
                        loop.call_soon_threadsafe(waiter.wake_task)

    def add_threads() -> None:
        """Add two threads, which each repeat this. They get the GIL, and so multiply, only while calls block."""
        for _ in range(min(2, len(batch))):
            PLUGIN_EXECUTOR.submit(run_added_thread)

    def run_added_thread() -> None:
        add_threads()
        drain_batch()

    PLUGIN_EXECUTOR.submit(drain_batch)
    loop.call_later(_MAX_SHARED_THREAD_SECONDS, add_threads)


async def _finish_call(call: PluginCall) -> None:
    """Await the result of an async `call`. Repeat the call in a subprocess if its plugin needs a main thread."""
    _running_plugin.set(call.plugin)
    if inspect.isawaitable(call.result):
        await _await_result(call)
    if call.plugin.needs_main_thread:
        pool = _get_process_pool()
        try:
            request = call.plugin.pickled, call.arguments, call.keywords, call.logged_values
            call.result, call.logged_values, call.error = await asyncio.wrap_future(pool.submit(_run_request, *request))
        except BrokenExecutor:
            if pool is _get_process_pool():
                _get_process_pool.cache_clear()
            call.error = RolloutError(f"the subprocess of {call.plugin.name} was killed or crashed")


async def _await_result(call: PluginCall) -> None:
    awaitable: Awaitable[Any] = call.result
    try:
        call.result = await awaitable
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        call.result, call.error = None, error


@functools.cache
def _detect_signal_handlers() -> None:
    """Mark each plugin that calls `signal.signal`. Its exception is no evidence, since a plugin may catch that."""

    def mark_plugin(*_: object) -> None:
        if (plugin := _running_plugin.get()) and threading.current_thread() is not threading.main_thread():
            plugin.needs_main_thread = True

    sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, __name__)
    sys.monitoring.register_callback(_MONITORING_TOOL_ID, sys.monitoring.events.PY_START, mark_plugin)
    sys.monitoring.set_local_events(_MONITORING_TOOL_ID, signal.signal.__code__, sys.monitoring.events.PY_START)


@functools.cache
def _get_process_pool() -> Executor:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    process_count = min(_MAX_PROCESS_COUNT, os.cpu_count() or 1)
    return ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), _initialize_subprocess)


def _initialize_subprocess() -> None:
    """Accept signals except Ctrl-C, which is for the parent, and exit with the parent even if that is killed."""
    import multiprocessing

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


_load_plugin = functools.cache(pickle.loads)


def _run_request(pickled_plugin: bytes, *fields: Any) -> tuple[Any, dict[str, Any], RolloutError | None]:
    """Run a call in a subprocess. An error is returned as text, since a traceback cannot be pickled."""
    call = PluginCall(_load_plugin(pickled_plugin), *fields)
    call.run()
    if inspect.isawaitable(call.result):
        asyncio.run(_await_result(call))
    error = RolloutError(call.plugin.describe_error(call.error)) if call.error else None
    return call.result, call.logged_values, error
