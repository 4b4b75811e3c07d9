"""The startup queries for the action schema, tools and tasks of OpenEnv servers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from itertools import islice
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from envs.base import SLOW_CALL_SECONDS
from envs.errors import EpisodeRestartError, InputError
from envs.openenv.client import Connection, MessageRejectedError, ServerCapacityError
from envs.openenv.connection_pool import ConnectionPool
from envs.openenv.environment import LIST_TOOLS_ACTION, NONDETERMINISTIC_RESET_HINT, ServerInfo
from envs.openenv.formatting import format_system_prompt
from envs.openenv.reset_check import SAMPLE_SIZE, check_distinct_problems, fetch_reset_hash
from envs.settings import EnvSettings
from envs.support.auth import make_auth_headers, read_client_token
from envs.support.coroutines import run_in_thread
from envs.support.loopback import is_loopback
from envs.tasks import Task, is_held_out

MAX_TASKS = 1_000_000

log = logging.getLogger(__name__)


def list_tasks(settings: EnvSettings, preferred_splits: Sequence[str]) -> list[Task]:
    """Return the first server's tasks in the first of `preferred_splits` that it has, or none without a task API."""
    return run_in_thread(_list_tasks(settings, preferred_splits))


def discover_servers(settings: EnvSettings, tasks: Iterable[Task], *, checks_determinism: bool) -> ServerInfo:
    """Query the servers of `settings`, and check the resets of the first `tasks`.

    If `checks_determinism`, every reset of the first task must give the same observation, on every server.
    """
    sample = list(islice(tasks, SAMPLE_SIZE))
    return run_in_thread(_discover_servers(settings, sample, checks_determinism=checks_determinism and bool(sample)))


async def _list_tasks(settings: EnvSettings, preferred_splits: Sequence[str]) -> list[Task]:
    async with _connect_to_server(settings, 0) as (connection, _):
        url = connection.url
        env_names = await _fetch_json(url, "list_environments")
        prefix = quote(env_names[0], safe="") if env_names else ""
        if not (splits := [entry["name"] for entry in (prefix and await _fetch_json(url, f"{prefix}/splits")) or ()]):
            return []
        # The fallback is the first split that is held out exactly if `preferred_splits[0]` is, or else the first split.
        fallback = min(splits, key=lambda name: is_held_out(name) != is_held_out(preferred_splits[0]))
        split = next((name for name in preferred_splits if name in splits), fallback)
        entries = (await _fetch_json(url, f"{prefix}/tasks", {"split": split}) or {}).get("tasks", [])
        # `entries` may be only a preview of the split.
        count = (await _fetch_json(url, f"{prefix}/num_tasks", {"split": split}) or {}).get("num_tasks", len(entries))
    if count > MAX_TASKS:
        raise InputError(f"{url} has {count:,} tasks. Set env.tasks to a file with at most {MAX_TASKS:,} of them.")
    log.info("The server has %d tasks in its split %s", count, split)
    entries = [entry if isinstance(entry, dict) else {} for entry in entries] if len(entries) == count else [{}] * count
    ids = [entry.get("task_id", entry.get("id")) for entry in entries]
    has_ids = None not in ids and len(set(map(str, ids))) == count
    return [
        Task(
            task_id=str(ids[index]) if has_ids else f"{split}-{index}",
            prompt="",
            extra={"split": split, "index": index, "seed": index} | ({"task_id": ids[index]} if has_ids else {}),
            split=split,
            domain=str(entry.get("domain") or "general"),
            difficulty=str(entry.get("difficulty") or "unrated"),
        )
        for index, entry in enumerate(entries)
    ]


async def _discover_servers(settings: EnvSettings, tasks: Sequence[Task], *, checks_determinism: bool) -> ServerInfo:
    arguments = tasks[0].extra if tasks else {"seed": 0}
    distinct_hashes, server_infos = set(), set()
    for index in range(len(settings.url) or 1):
        async with _connect_to_server(settings, index) as (connection, pool):
            url = connection.url
            reset_hashes = [await fetch_reset_hash(connection, arguments) for _ in range(2)]
            distinct_hashes.update(reset_hashes)
            has_tools = await _detect_tools(connection)
            schema, metadata = await _fetch_json(url, "schema") or {}, await _fetch_json(url, "metadata") or {}
            if index == 0:
                await check_distinct_problems(connection, pool, tasks, reset_hashes)
        if checks_determinism and len(distinct_hashes) > 1:
            cause = f"returned different first observations for the same reset arguments, {arguments!r:.200}"
            raise InputError(f"{url} {cause}. {NONDETERMINISTIC_RESET_HINT}")
        if not (has_tools or "action" in schema):
            raise InputError(f"{url} must list tools or provide an `action` schema at /schema, but does neither.")
        # The stock server describes every environment as "<its class> environment".
        if (description := metadata.get("description") or "") == f"{metadata.get('name')} environment":
            description = ""
        prompt = description if has_tools else format_system_prompt(description, schema["action"])
        observation, action = (schema.get(name, {}).get("properties", {}) for name in ("observation", "action"))
        server_infos.add(ServerInfo(prompt, has_tools, frozenset(observation.keys() - action.keys())))
    if len(server_infos) > 1:
        raise InputError(f"env.url must list servers of one environment, but {', '.join(settings.url)} differ.")
    return server_infos.pop()


async def _detect_tools(connection: Connection) -> bool:
    with suppress(MessageRejectedError):
        observation = (await connection.request_observation("step", LIST_TOOLS_ACTION)).observation
        match observation:
            case {"metadata": {"error_type": "list_tools_failed"} as metadata}:
                raise InputError(f"{connection.url} failed to list its tools: {metadata.get('error')}")
        return bool(observation.get("tools"))
    return False


@asynccontextmanager
async def _connect_to_server(settings: EnvSettings, index: int) -> AsyncIterator[tuple[Connection, ConnectionPool]]:
    """Connect to server `index`. Fail at once for a wrong URL, but wait for one that is starting or at capacity."""
    urls = settings.url[index : index + 1]
    name = urls[0] if urls else "The server of env.command"
    message = "%s has not completed the startup resets and queries after %g s. The limit is env.timeout (%g s)."
    warning_timer = asyncio.get_running_loop().call_later(
        SLOW_CALL_SECONDS, log.warning, message, name, SLOW_CALL_SECONDS, settings.timeout
    )
    try:
        for url in urls:
            try:
                (await asyncio.wait_for(Connection.open(url, read_client_token(url)), settings.timeout)).close()
            except ServerCapacityError:
                log.info("Waiting for a connection to %s, which is at capacity", url)
            except EpisodeRestartError as error:
                raise InputError(f"env.url: {error}") from None
        with closing(ConnectionPool(urls, settings.command, settings.timeout)) as pool:
            connection = await pool.acquire()
            async with asyncio.timeout(settings.timeout):
                yield connection, pool
    except TimeoutError:
        raise InputError(f"{name} did not respond within env.timeout ({settings.timeout:g} s).") from None
    finally:
        warning_timer.cancel()


async def _fetch_json(url: str, path: str, body: dict[str, str] | None = None) -> Any:
    """GET `path` under `url`, or POST `body` to it. Return the response, or None if the route does not exist."""
    parts = urlsplit(url)
    address = parts._replace(path=f"{parts.path}/{path}").geturl()
    headers = make_auth_headers(read_client_token(url))  # aiohttp removes the token on a cross-origin redirect.
    try:
        async with (
            aiohttp.ClientSession(trust_env=not is_loopback(parts.hostname or "")) as session,
            session.request("POST" if body else "GET", address, json=body, headers=headers) as response,
        ):
            if response.status in (404, 405, 501):
                return None
            response.raise_for_status()
            return await response.json()
    except (aiohttp.ClientError, ValueError, TimeoutError) as error:
        raise InputError(f"The request to {address} failed: {error}") from None
