"""The proxy's routes, independent of the HTTP server. A request's API key selects its session."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from typing import NamedTuple, Protocol

import orjson
import xxhash

from rollout.proxy import anthropic_messages, chat_completions, responses
from rollout.proxy.protocol import Api, ApiError, JsonObject, ModelRequest, encode_event, get_field
from rollout.proxy.session import PendingCall, ProxySession

MAX_BODY_BYTES = 16 * 2**20
HEADER_DELAY_SECONDS = 20.0
"""The time for which a response's headers wait for the reply, so that an early error has its HTTP status."""
KEEP_ALIVE_SECONDS = 3.0

_MODEL_PATH_PREFIX = "/v1/models/"


class HttpRequest(Protocol):
    """A request, as an HTTP server passes it to `handle_request`."""

    method: str
    path: str
    headers: Mapping[str, str]
    """The names are case-insensitive."""

    def read_chunks(self) -> AsyncIterator[bytes]:
        """Yield the body. Raise `ValueError` if its encoding is invalid."""

    async def write_chunk(self, content_type: str, chunk: bytes) -> None:
        """Send `chunk` ahead of the response's body. The first call sends the status 200 and `content_type`."""


class HttpResponse(NamedTuple):
    body: bytes
    status: int = 200
    content_type: str = "application/json"


def generate_api_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


async def handle_request(sessions: Mapping[str, ProxySession], request: HttpRequest) -> HttpResponse:
    """Answer `request` from the one of `sessions` that its API key names.

    The server must cancel this if the client disconnects, and close the connection if it raises `CancelledError`.
    """
    headers, path = request.headers, "/v1/models" if request.path.startswith(_MODEL_PATH_PREFIX) else request.path
    api, handler = _ROUTES.get((request.method, path), (None, _reject_path))
    api = api or (anthropic_messages if "anthropic-version" in headers else chat_completions)
    bearer_token = headers.get("Authorization", "").partition(" ")[2]
    session = sessions.get(bearer_token) or sessions.get(headers.get("x-api-key", ""))
    if session is None:
        return _make_error_response(api, ApiError("The API key has no running episode.", "invalid_api_key", 401))
    try:
        return await handler(api, session, request)
    except ApiError as error:
        session.last_error = error
        return _make_error_response(api, error)
    except ConnectionError:
        raise asyncio.CancelledError from None  # The server would log the client's disconnect as an error.
    except Exception as error:  # After a 500, the agent could exit normally and be scored.
        session.record_failure(error)
        return _make_error_response(api, _make_ended_error())


async def _read_body(request: HttpRequest) -> bytes:
    chunks, size = [], 0
    if int(request.headers.get("Content-Length", 0)) <= MAX_BODY_BYTES:
        async for chunk in request.read_chunks():
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                break
            chunks.append(chunk)
        else:
            return b"".join(chunks)
    raise ApiError(f"A request body may have at most {MAX_BODY_BYTES:,} bytes.", "request_too_large", 413)


async def _read_request(
    api: Api, session: ProxySession, request: HttpRequest
) -> tuple[bytes, JsonObject, ModelRequest]:
    try:
        body = orjson.loads(raw_body := await _read_body(request))
        body["model"] = get_field(body, "model", str, session.model)
        model_request = session.decode_request(api, body)
        # orjson reads deeper nesting than it writes, and a response or a dump has these fields.
        orjson.dumps([[[[[body.get(name) for name in ("tools", "text", "metadata", "tool_choice")]]]]])
    except (ValueError, orjson.JSONEncodeError, RecursionError) as error:
        raise ApiError(f"Invalid request: {error}.") from None
    return raw_body, body, model_request


async def _handle_call(api: Api, session: ProxySession, request: HttpRequest) -> HttpResponse:
    raw_body, body, model_request = await _read_request(api, session, request)
    idempotency_key = request.headers.get("Idempotency-Key")
    request_key: Hashable = request.path, idempotency_key, xxhash.xxh3_128_digest(raw_body)
    is_retry = bool(idempotency_key) or request.headers.get("x-stainless-retry-count", "0") != "0"
    call = session.submit_request(model_request, request_key, is_retry=is_retry)
    try:
        response = await _wait_for_reply(api, request, body, call)
    except (asyncio.CancelledError, ConnectionError):
        session.mark_undelivered(request_key, call)
        raise
    session.mark_delivered(request_key, call)
    return response


async def _wait_for_reply(api: Api, request: HttpRequest, body: JsonObject, call: PendingCall) -> HttpResponse:
    """Wait for `call`, and keep the connection alive if it is slow. A disconnect does not cancel `call`."""
    is_stream = bool(body.get("stream"))
    content_type = "text/event-stream" if is_stream else "application/json"
    await asyncio.wait([call], timeout=HEADER_DELAY_SECONDS)
    is_slow = not call.done()
    while not call.done():
        # JSON allows leading whitespace.
        await request.write_chunk(content_type, api.KEEP_ALIVE_EVENT if is_stream else b"\n")
        await asyncio.wait([call], timeout=KEEP_ALIVE_SECONDS)
    result = _make_ended_error() if call.cancelled() else call.result()
    if not isinstance(result, ApiError):
        payload = api.encode_stream(result, body) if is_stream else orjson.dumps(api.encode_reply(result, body))
    elif not is_slow:
        raise result
    elif is_stream:
        payload = encode_event(api.encode_error(result))
    else:
        # The status 200 is already sent. The connection is closed, and the client's retry gets the error's status.
        raise asyncio.CancelledError
    return HttpResponse(payload, content_type=content_type)


async def _count_tokens(api: Api, session: ProxySession, request: HttpRequest) -> HttpResponse:
    *_, model_request = await _read_request(api, session, request)
    return HttpResponse(orjson.dumps({"input_tokens": session.count_tokens(model_request)}))


async def _describe_models(api: Api, session: ProxySession, request: HttpRequest) -> HttpResponse:
    """Return the model list or one model, with the fields of both providers. Every name refers to the policy."""
    requested_name = request.path.partition(_MODEL_PATH_PREFIX)[2]
    name = requested_name or session.model
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rollout", "type": "model"}
    model |= {"display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    page = {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    return HttpResponse(orjson.dumps(model if requested_name else page))


async def _reject_path(api: Api, session: ProxySession, request: HttpRequest) -> HttpResponse:
    paths = "POST /v1/chat/completions, /v1/responses, /v1/messages and /v1/messages/count_tokens, and GET /v1/models"
    raise ApiError(f"The proxy serves {paths}, got {request.method} {request.path!r:.100}.", "not_found", 404)


def _make_ended_error() -> ApiError:
    return ApiError("The episode has ended.", "episode_ended", 410)


def _make_error_response(api: Api, error: ApiError) -> HttpResponse:
    return HttpResponse(orjson.dumps(api.encode_error(error)), error.status)


type _Handler = Callable[[Api, ProxySession, HttpRequest], Awaitable[HttpResponse]]

_ROUTES: dict[tuple[str, str], tuple[Api | None, _Handler]] = {
    ("POST", "/v1/chat/completions"): (chat_completions, _handle_call),
    ("POST", "/v1/responses"): (responses, _handle_call),
    ("POST", "/v1/messages"): (anthropic_messages, _handle_call),
    ("POST", "/v1/messages/count_tokens"): (anthropic_messages, _count_tokens),
    ("GET", "/v1/models"): (None, _describe_models),
}
