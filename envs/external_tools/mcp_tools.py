"""The tools of MCP servers, and the assignment of connections to episodes.

An episode has its own HTTP session or stdio process from its first call. Since a process is expensive, stateless calls
borrow one from a pool until the episode makes another kind of call. A pooled process has only served stateless calls.
"""

import asyncio
import functools
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from envs.errors import InputError, RolloutError
from envs.external_tools.mcp_connection import McpConnection, McpTimeoutError, is_url
from envs.messages import Tool, ToolCall, make_tool
from envs.support.coroutines import get_semaphore, run_in_thread
from envs.tools import ToolError, ToolSource, require_arguments

_MAX_POOLED_PROCESSES = 8
"""The limit for each server, in one env worker."""
_MAX_EPISODES_WITH_PROCESSES = 64
"""The limit in one env worker. One slot covers all of an episode's servers, so that episodes cannot deadlock."""
_RECONNECT_INTERVAL_SECONDS = 1


class McpTool(NamedTuple):
    entry: str
    """The server's entry in `env.mcp`."""
    schema: Tool
    is_stateless: bool
    """Whether the tool is declared read-only, and not limited to the server's own data."""


def load_mcp_tools(entries: Sequence[str], timeout: float) -> ToolSource:
    """List the tools of the servers in `entries` once, so that all episodes of the run get the same schemas."""
    try:
        tools = [tool for entry in dict.fromkeys(entries) for tool in run_in_thread(_list_tools(entry, timeout))]
    except RolloutError as error:
        raise InputError(str(error)) from None
    return functools.partial(McpSession, tools, timeout)


class McpSession:
    """The `ToolSession` of all MCP servers."""

    def __init__(self, tools: Sequence[McpTool], timeout: float) -> None:
        self.tools = [(tool.schema, functools.partial(self._run_call, tool)) for tool in tools]
        self._timeout = timeout
        self._connections: dict[str, McpConnection] = {}
        self._process_slots: asyncio.Semaphore | None = None

    async def close(self) -> None:
        try:
            await asyncio.gather(*(connection.close() for connection in self._connections.values()))
        finally:
            if self._process_slots:
                self._process_slots.release()

    async def _run_call(self, tool: McpTool, call: ToolCall) -> str:
        entry, name, arguments = tool.entry, tool.schema["function"]["name"], require_arguments(call)
        if entry not in self._connections:
            if is_url(entry):
                self._connections[entry] = await _open_session(entry, self._timeout)
            elif tool.is_stateless:
                return await _get_pool(asyncio.get_running_loop(), entry, self._timeout).call_tool(name, arguments)
            else:
                if not self._process_slots:
                    await (slots := get_semaphore(McpSession, _MAX_EPISODES_WITH_PROCESSES)).acquire()
                    self._process_slots = slots
                self._connections[entry] = await _start_process(entry, self._timeout)
        return await self._connections[entry].call_tool(name, arguments)


class _ProcessPool:
    """The processes of one server for stateless calls. Each runs one call at a time, so a crash fails no other."""

    def __init__(self, entry: str, timeout: float) -> None:
        self._entry, self._timeout = entry, timeout
        self._idle: list[McpConnection] = []
        self._slots = asyncio.Semaphore(_MAX_POOLED_PROCESSES)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        async with self._slots:
            if self._idle:
                try:
                    return await self._call_and_release(self._idle.pop(), name, arguments)
                except McpTimeoutError:
                    raise
                except RolloutError:
                    pass  # The process may have died while it was idle, and a stateless call can be repeated.
            return await self._call_and_release(await _start_process(self._entry, self._timeout), name, arguments)

    async def _call_and_release(self, connection: McpConnection, name: str, arguments: dict[str, Any]) -> str:
        try:
            text = await connection.call_tool(name, arguments)
        except ToolError:
            self._idle.append(connection)
            raise
        except BaseException:
            await connection.close()
            raise
        self._idle.append(connection)
        return text


@functools.cache
def _get_pool(loop: asyncio.AbstractEventLoop, entry: str, timeout: float) -> _ProcessPool:
    return _ProcessPool(entry, timeout)


async def _start_process(entry: str, timeout: float) -> McpConnection:
    """Start the stdio server `entry`. Starts are limited to one per core, so that load causes no timeout."""
    async with get_semaphore(_start_process, os.cpu_count() or 1):
        return await McpConnection(entry, timeout).open()


async def _open_session(entry: str, timeout: float) -> McpConnection:
    """Connect to the HTTP server `entry`. Retry for `timeout` seconds, since it may be restarting."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(RolloutError):
            return await McpConnection(entry, timeout).open()
        await asyncio.sleep(_RECONNECT_INTERVAL_SECONDS)
    return await McpConnection(entry, timeout).open()


async def _list_tools(entry: str, timeout: float) -> list[McpTool]:
    connection = await McpConnection(entry, timeout).open()
    try:
        listed_tools = await connection.list_tools()
    finally:
        await connection.close()
    tools = []
    for tool in listed_tools:
        # OpenAI's API and some chat templates require `properties`, which MCP allows a schema to omit.
        tool.input_schema.setdefault("properties", {})
        schema = make_tool(tool.name, tool.description or "", tool.input_schema)
        # `readOnlyHint` alone is not enough: the sequential-thinking server declares it, and keeps a history.
        hints = tool.annotations
        is_stateless = bool(hints and hints.read_only_hint and hints.open_world_hint is not False)
        tools.append(McpTool(entry, schema, is_stateless))
    return tools
