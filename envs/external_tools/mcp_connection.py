"""One connection to an MCP server: a child process on stdio, or a Streamable HTTP session."""

import asyncio
import functools
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from string import Template
from typing import Any, Self

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from envs.errors import RolloutError
from envs.external_tools.outages import reports_outage
from envs.support.plugins import convert_to_text
from envs.support.redaction import Redactor, is_secret_name, mask_secrets
from envs.support.settings_model import reject_redacted
from envs.support.subprocesses import build_stdio_command_with_reaper, read_log_tail
from envs.tools import InvalidCallError, ToolError

_MIN_START_TIMEOUT = 60
_MAX_EVENT_BYTES = 64 * 2**20
_TRANSPORT_ERROR_CODES = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST}
"""The codes with which the client reports that it received no valid response."""
_MASKED_EXCEPTION = re.compile(r"(Error (executing|calling) tool \S+ ?)+")
"""All that the Python SDKs send for an unexpected exception. They log its traceback to stderr."""
_MAX_TRACEBACK_BYTES = 2**20

_get_ssl_context = functools.cache(httpx2.create_ssl_context)

# The client logs a traceback for each line of a server's stdout that is not JSON, such as a banner.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class McpTimeoutError(RolloutError):
    """A request that the server did not answer in time."""


def is_url(entry: str) -> bool:
    return bool(re.match(r"\s*https?://", entry, re.IGNORECASE))


class McpConnection:
    def __init__(self, entry: str, timeout: float) -> None:
        """Prepare a connection to `entry` of `env.mcp`, whose calls may take `timeout` seconds each."""
        self._entry, self._timeout = entry, timeout
        redactor = Redactor()
        self._label = redactor.redact_value(entry, ["mcp"])
        self._variables = {name: os.environ[name] for name in Template(entry).get_identifiers() if name in os.environ}
        for name, value in self._variables.items():
            redactor.redact_value(value, [name])
        self._secrets = redactor.secrets
        self._log_descriptor: int | None = None
        self._http_status = 200
        self._client: Client
        self._task: asyncio.Task[None]

    async def open(self) -> Self:
        """Start the process or the session. Raise `RolloutError`, with the server's stderr, if that fails."""
        ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold_client(ready))
        try:
            self._client = await ready
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def list_tools(self) -> list[types.Tool]:
        tools, cursor = [], None
        with self._convert_errors("tools/list", self._timeout):
            async with asyncio.timeout(self._timeout):
                while True:
                    page = await self._client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
            if not tools:
                raise ValueError("the server has no tools")
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Return the result as text. Raise `ToolError` if the server rejects the call, `RolloutError` if it fails."""
        log_offset = 0 if self._log_descriptor is None else os.fstat(self._log_descriptor).st_size
        with self._convert_errors(f"the tool {name}", self._timeout):
            try:
                async with asyncio.timeout(self._timeout):
                    result = await self._client.call_tool(name, arguments)
            except MCPError as error:
                message = mask_secrets(error.message, self._secrets)
                if error.code == types.INVALID_PARAMS and self._http_status <= 400:
                    raise InvalidCallError(message) from None
                if error.code in _TRANSPORT_ERROR_CODES or self._http_status >= 300:
                    raise
                raise self._create_tool_error(message, arguments, log_offset) from None
            text = mask_secrets(_format_result(result), self._secrets)
            if result.is_error:
                raise self._create_tool_error(text, arguments, log_offset)
            return text

    def _create_tool_error(self, message: str, arguments: dict[str, Any], log_offset: int) -> Exception:
        """Return a `ToolError`, unless the server may be at fault. The call's stderr starts at `log_offset`."""
        details = message
        if _MASKED_EXCEPTION.fullmatch(message):
            descriptor = self._log_descriptor
            log = b"" if descriptor is None else os.pread(descriptor, _MAX_TRACEBACK_BYTES, log_offset)
            if not (details := log.decode(errors="replace").strip()):
                return RuntimeError(f"{message}. The server hides the cause, which may be an outage")
        return RuntimeError(message) if reports_outage(details, str(arguments)) else ToolError(message)

    async def _hold_client(self, ready: asyncio.Future[Client]) -> None:
        """Keep the client open until cancelled. The task that enters its context must also exit it."""
        timeout = max(self._timeout, _MIN_START_TIMEOUT)
        async with AsyncExitStack() as resources:
            try:
                with self._convert_errors("the connection", timeout):
                    create_transport = (
                        self._create_http_transport if is_url(self._entry) else self._create_stdio_transport
                    )
                    reject_redacted(self._entry, "the entry")
                    client = Client(create_transport(resources), validate_tool_results=False, cache=None)
                    async with asyncio.timeout(timeout) as deadline, client:
                        deadline.reschedule(None)
                        ready.set_result(client)
                        await asyncio.Event().wait()
            except RolloutError as error:
                if not ready.done():
                    ready.set_exception(error)

    def _create_stdio_transport(self, resources: AsyncExitStack) -> Any:
        self._log_descriptor, log_path = tempfile.mkstemp(prefix="rollout-mcp-")
        resources.callback(os.close, self._log_descriptor)
        resources.callback(Path(log_path).unlink, missing_ok=True)
        read_descriptor, write_descriptor = os.pipe()
        resources.callback(os.close, write_descriptor)
        reaper_pipe = resources.enter_context(os.fdopen(read_descriptor))
        program, *arguments = build_stdio_command_with_reaper(self._entry, 2, log_path)
        # A tool could reveal its environment to the model, so it gets only the secrets that its command names.
        public = {name: value for name, value in os.environ.items() if Redactor().redact_value(value, [name]) == value}
        parameters = StdioServerParameters(command=program, args=arguments, env=public | self._variables)
        return stdio_client(parameters, errlog=reaper_pipe)

    def _create_http_transport(self, resources: AsyncExitStack) -> Any:
        if unset := set(Template(self._entry).get_identifiers()) - self._variables.keys():
            raise ValueError(f"the environment variable {min(unset)} is not set")
        url, *header_lines = shlex.split(self._entry)
        headers = {}
        for line in header_lines:
            name, colon, value = line.partition(":")
            if not (colon and value.strip()) or (is_secret_name(name) and "$" not in value):
                self._label = url.partition("?")[0]
                raise ValueError("each header must be quoted, with any secret in a variable: 'X-Api-Key: $MY_KEY'")
            headers[name] = Template(value).safe_substitute(self._variables).strip()
        http_client = httpx2.AsyncClient(
            headers=headers, timeout=None, verify=_get_ssl_context(), event_hooks={"response": [self._record_status]}
        )
        resources.push_async_callback(http_client.aclose)
        return streamable_http_client(
            Template(url).safe_substitute(self._variables),
            http_client=http_client,
            max_sse_event_size=_MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )

    async def _record_status(self, response: httpx2.Response) -> None:
        """Store the status of a request, since the client reports an HTTP error as it does a JSON-RPC error."""
        if response.request.method == "POST":
            self._http_status = response.status_code

    @contextmanager
    def _convert_errors(self, operation: str, timeout: float) -> Iterator[None]:
        """Raise a failure of `operation` as a `RolloutError` that has the server's stderr and none of its secrets."""
        try:
            yield
        except ToolError:
            raise
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            is_timeout = isinstance(error, TimeoutError)
            cause = f"no response within {timeout:g} s" if is_timeout else str(error) or type(error).__name__
            if self._http_status >= 300:
                cause += f" (HTTP status {self._http_status})"
            if (
                self._log_descriptor is not None
                and not self._task.done()
                and (tail := read_log_tail(self._log_descriptor))
            ):
                cause += f". The server's stderr ends with:\n{tail}"
            message = f"env.mcp: {self._label}: {operation} failed: {mask_secrets(cause, self._secrets)}"
            raise (McpTimeoutError if is_timeout else RolloutError)(message) from None


def _format_result(result: types.CallToolResult) -> str:
    """Return the text of `result`, with a placeholder for each binary part."""
    parts = []
    for part in result.content:
        match part:
            case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink(uri=uri) | types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri)):
                parts.append(f"[resource: {uri}]")
            case types.ImageContent() | types.AudioContent():
                parts.append(f"[{part.mime_type} content omitted]")
    return (
        "\n".join(parts) if parts or result.structured_content is None else convert_to_text(result.structured_content)
    )
