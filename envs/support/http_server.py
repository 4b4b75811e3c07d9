"""An ASGI server with bearer authentication, cross-origin protection and request size limits."""

import hmac
import socket
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from envs.errors import InputError
from envs.support.loopback import is_loopback


def open_listener(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`, so that a conflict is reported before a slow startup. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Else each response waits 40 ms for an ACK.
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_app(
    app: ASGIApp,
    listener: socket.socket,
    max_bytes: int,
    token: str = "",
    max_put_bytes: int = 0,
    exempt_prefixes: tuple[str, ...] = (),
) -> None:
    """Serve `app` until Ctrl-C. `max_bytes` limits WebSocket messages and bodies; a PUT may have `max_put_bytes`.

    For the paths that start with one of `exempt_prefixes`, `app` itself must check credentials and body sizes.
    """
    is_local = is_loopback(listener.getsockname()[0])
    guard = RequestGuard(app, max_bytes, max_put_bytes, token, exempt_prefixes, is_local=is_local)
    config = uvicorn.Config(
        guard,
        log_level="warning",
        ws_max_size=max_bytes,
        ws_per_message_deflate=False,
        timeout_keep_alive=120,  # Above the clients' idle timeouts, so that none reuses a connection as it closes.
        timeout_graceful_shutdown=1,
    )
    uvicorn.Server(config).run([listener])


class RequestGuard:
    """Middleware that sets `request.auth` to whether the request was authenticated by `token`."""

    def __init__(
        self,
        app: ASGIApp,
        max_bytes: int,
        max_put_bytes: int,
        token: str = "",
        exempt_prefixes: tuple[str, ...] = (),
        *,
        is_local: bool = True,
    ) -> None:
        self._app, self._token, self._exempt_prefixes, self._is_local = app, token, exempt_prefixes, is_local
        self._max_bytes, self._max_put_bytes = max_bytes, max(max_bytes, max_put_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = self._max_put_bytes if scope.get("method") == "PUT" else self._max_bytes
        is_exempt = scope.get("path", "").startswith(self._exempt_prefixes)
        error = None if scope["type"] == "lifespan" else self._check_request(scope, limit, is_exempt)
        if not error:
            has_limit = scope["type"] == "http" and not is_exempt
            await self._app(scope, _limit_body_size(receive, limit) if has_limit else receive, send)
        elif scope["type"] == "http":
            await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    def _check_request(self, scope: Scope, limit: int, is_exempt: bool) -> HTTPException | None:
        """Return the error with which to reject the request, or None to accept it."""
        path, headers = scope["path"], Headers(scope=scope)
        is_navigation = (scope.get("method"), path, headers.get("sec-fetch-mode")) == ("GET", "/", "navigate")
        host = headers.get("host", "")
        is_cross_origin = headers.get("origin", f"://{host}").partition("://")[2] != host
        if is_cross_origin or not (is_navigation or headers.get("sec-fetch-site", "none") in ("none", "same-origin")):
            return HTTPException(403, "Cross-origin requests from web pages are not allowed.")
        # Prevents DNS rebinding: a page can resolve its own domain to loopback, and would then be same-origin.
        if self._is_local and not self._token and not is_loopback(_parse_hostname(host)):
            return HTTPException(403, f"The Host header must be localhost or a loopback address, got {host!r:.100}.")
        if is_exempt:
            return None
        provided, expected = headers.get("authorization", "").encode(), f"Bearer {self._token}".encode()
        scope["auth"] = bool(self._token) and hmac.compare_digest(provided, expected)
        if self._token and path != "/health" and not scope["auth"]:
            return HTTPException(401, "The bearer token is missing or invalid.", {"WWW-Authenticate": "Bearer"})
        return _make_size_error(limit) if int(headers.get("content-length", 0)) > limit else None


def _limit_body_size(receive: Receive, limit: int) -> Receive:
    """Wrap `receive` to raise after `limit` bytes, since a chunked body has no Content-Length."""
    size = 0

    async def receive_with_limit() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > limit:
            raise _make_size_error(limit)
        return message

    return receive_with_limit


def _make_size_error(limit: int) -> HTTPException:
    return HTTPException(413, f"A request body may have at most {limit:,} bytes.")


def _parse_hostname(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
