"""The proxy's routes as an ASGI app, for agents that run elsewhere."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollout.proxy.handlers import HttpResponse, handle_request
from rollout.proxy.session import ProxySession

AGENT_PATH_PREFIX = "/v1/"


class _AsgiRequest:
    """An `HttpRequest` on ASGI."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._send = Request(scope, receive), send
        self.method, self.path = scope["method"], scope["path"]
        self.headers: Mapping[str, str] = self._request.headers
        self._body_read, self.has_sent_headers = asyncio.Event(), False

    async def read_chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._request.stream():
                yield chunk
        except ClientDisconnect:
            raise ConnectionResetError from None
        self._body_read.set()

    async def write_chunk(self, content_type: str, chunk: bytes) -> None:
        if not self.has_sent_headers:
            self.has_sent_headers, headers = True, [(b"content-type", content_type.encode())]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def complete_response(self, response: HttpResponse) -> None:
        if self.has_sent_headers:
            await self._send({"type": "http.response.body", "body": response.body})
        else:
            app = Response(response.body, response.status, media_type=response.content_type)
            await app(self._request.scope, self._request.receive, self._send)

    async def cancel_on_disconnect(self, task: asyncio.Task[HttpResponse]) -> None:
        await self._body_read.wait()
        await self._request.receive()  # After the body, the only message is `http.disconnect`.
        task.cancel()


class AgentApi:
    def __init__(self, sessions: Mapping[str, ProxySession]) -> None:
        self._sessions = sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = _AsgiRequest(scope, receive, send)
        handler = asyncio.create_task(handle_request(self._sessions, request))
        disconnect_watcher = asyncio.create_task(request.cancel_on_disconnect(handler))
        try:
            response = await handler
        except asyncio.CancelledError:  # On Ctrl-C, uvicorn would print a traceback for each waiting agent.
            if request.has_sent_headers:
                return  # uvicorn closes the connection of an incomplete response.
            response = HttpResponse(b'{"error":{"message":"The server is stopping."}}', 503)
        finally:
            disconnect_watcher.cancel()
        await request.complete_response(response)
