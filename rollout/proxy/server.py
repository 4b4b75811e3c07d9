"""The proxy's HTTP server in an env worker. There is one for each event loop."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from envs.base import ProxyAccess
from envs.support.subprocesses import clean_up_if_killed
from rollout.proxy.handlers import HttpResponse, generate_api_key, handle_request
from rollout.proxy.session import ProxySession

_BACKLOG = 4096


class _AiohttpRequest:
    """An `HttpRequest` on aiohttp."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request, self.method, self.path = request, request.method, request.path
        self.headers: Mapping[str, str] = request.headers
        self._stream: web.StreamResponse | None = None

    async def read_chunks(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._request.content.readany():
                yield chunk
        except web.RequestPayloadError as error:
            raise ValueError(error) from None

    async def write_chunk(self, content_type: str, chunk: bytes) -> None:
        if self._stream is None:
            self._stream = web.StreamResponse(headers={"Content-Type": content_type})
            await self._stream.prepare(self._request)
        await self._stream.write(chunk)

    async def complete_response(self, response: HttpResponse) -> web.StreamResponse:
        if self._stream is None:
            return web.Response(body=response.body, status=response.status, content_type=response.content_type)
        with suppress(ConnectionError):
            await self._stream.write_eof(response.body)
        return self._stream


class _ProxyServer:
    def __init__(self) -> None:
        self.sessions: dict[str, ProxySession] = {}
        self.address: asyncio.Future[tuple[str, str]] = asyncio.get_running_loop().create_future()
        """The URL and the socket path, once the server is listening."""
        self._task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Serve until this task is cancelled, which `asyncio.run` does when it returns."""
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._dispatch_request)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            try:
                await runner.setup()
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-proxy-")))
                stack.enter_context(clean_up_if_killed([], directory))
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
                await web.UnixSite(runner, socket_path := str(directory / "socket"), backlog=_BACKLOG).start()
                self.address.set_result((f"http://127.0.0.1:{listener.getsockname()[1]}", socket_path))
                await loop.create_future()
            except OSError as error:
                self.address.set_exception(error)
            finally:
                del _servers[loop]
                await runner.cleanup()

    async def _dispatch_request(self, aiohttp_request: web.Request) -> web.StreamResponse:
        request = _AiohttpRequest(aiohttp_request)
        return await request.complete_response(await handle_request(self.sessions, request))


_servers: dict[asyncio.AbstractEventLoop, _ProxyServer] = {}


@asynccontextmanager
async def serve_session(session: ProxySession) -> AsyncIterator[ProxyAccess]:
    """Serve `session` under a new key, and close it at the end of the block. The first use starts the server."""
    loop = asyncio.get_running_loop()
    server = _servers.get(loop) or _servers.setdefault(loop, _ProxyServer())
    url, socket_path = await asyncio.shield(server.address)
    server.sessions[api_key := generate_api_key()] = session
    try:
        yield ProxyAccess(url, socket_path, api_key)
    finally:
        del server.sessions[api_key]
        session.close()
