"""Detection of a server that ignores the arguments of `reset`, so that different tasks are the same problem."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

from envs.errors import InputError
from envs.openenv.client import Connection, MessageRejectedError
from envs.openenv.connection_pool import ConnectionPool
from envs.openenv.formatting import hash_observation
from envs.tasks import Task

SAMPLE_SIZE = 8
"""The maximum number of tasks that are reset, and the length of the compared sequences."""
_MIN_DISTINCT_COUNT = 3
"""The minimum number of distinct problems in a sequence. With fewer, two random sequences may be equal by chance."""

log = logging.getLogger(__name__)


async def fetch_reset_hash(connection: Connection, arguments: dict[str, Any]) -> int:
    """Reset with `arguments`, and return the first observation's hash. Raise `InputError` if they are rejected."""
    try:
        return hash_observation((await connection.request_observation("reset", arguments)).observation)
    except MessageRejectedError as error:
        raise InputError(f"{connection.url} rejected the reset arguments {arguments!r:.200}: {error}") from None


async def check_distinct_problems(
    connection: Connection, pool: ConnectionPool, tasks: Sequence[Task], reset_hashes: Sequence[int]
) -> None:
    """Warn or raise `InputError` if the server returns the same problems for different `tasks`.

    `reset_hashes` are from all resets so far on `connection`: two or more, with the arguments of `tasks[0]`.
    """
    other_tasks = [task for task in tasks if task.extra != tasks[0].extra]
    if not other_tasks:
        return
    advice = "Set env.tasks to a file whose columns are the arguments that the server's reset() needs."
    if len(set(reset_hashes)) == 1:
        has_one_prompt = len({task.prompt for task in tasks}) == 1  # Otherwise the prompts may define the problems.
        if has_one_prompt and await _match_resets(connection, other_tasks, [reset_hashes[0]] * len(other_tasks)):
            log.warning(
                "%s returned the same first observation for the first %d tasks. Unless the problem is hidden state, "
                "the server ignores reset arguments such as %.200r and all tasks are one problem. %s",
                *(connection.url, len(tasks), tasks[0].extra, advice),
            )
        return
    sequence = list(reset_hashes)
    sequence += [await fetch_reset_hash(connection, tasks[0].extra) for _ in range(SAMPLE_SIZE - len(sequence))]
    if len(set(sequence)) < _MIN_DISTINCT_COUNT:
        return
    connection.is_reusable = False
    pool.release(connection)
    if await _match_resets(await pool.acquire(), list(islice(cycle(other_tasks), len(sequence))), sequence):
        raise InputError(
            f"{connection.url} ignores reset arguments such as {tasks[0].extra!r:.200}: every connection gets the same "
            f"sequence of problems, so different tasks would repeat one problem. {advice}"
        )


async def _match_resets(connection: Connection, tasks: Sequence[Task], expected_hashes: Sequence[int]) -> bool:
    """Return whether resetting with each of `tasks` gives `expected_hashes`. Stop at the first difference."""
    with suppress(InputError):  # A task whose reset is rejected fails later, in its own episodes.
        for task, expected_hash in zip(tasks, expected_hashes, strict=True):
            if await fetch_reset_hash(connection, task.extra) != expected_hash:
                return False
        return True
    return False
