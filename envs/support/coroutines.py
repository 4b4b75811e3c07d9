"""Helpers for coroutines that run concurrently, or on more than one event loop."""

import asyncio
import functools
import threading
from collections.abc import Coroutine, Hashable, Iterable
from concurrent.futures import Future
from typing import Any


async def gather_or_cancel[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Return the results of `coroutines` in order. The first failure cancels the others, and is raised unwrapped."""
    try:
        async with asyncio.TaskGroup() as task_group:
            tasks = [task_group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`. Use a new thread, since the caller (a notebook) may run an event loop."""
    result: Future[T] = Future()

    def run_coroutine() -> None:
        try:
            result.set_result(asyncio.run(coroutine))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run_coroutine, daemon=True).start()
    return result.result()


def get_semaphore(key: Hashable, limit: int) -> asyncio.Semaphore:
    """Return the running event loop's semaphore for `key`, which admits `limit` holders."""
    return _create_semaphore(asyncio.get_running_loop(), key, limit)


@functools.cache
def _create_semaphore(loop: asyncio.AbstractEventLoop, key: Hashable, limit: int) -> asyncio.Semaphore:
    return asyncio.Semaphore(limit)
