"""A WebSocket connection to an OpenEnv server, which holds one environment instance for it."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from envs.errors import EpisodeRestartError, RolloutError
from envs.openenv.formatting import format_error
from envs.support.auth import TOKEN_URLS_VARIABLE, TOKEN_VARIABLE, make_auth_headers
from envs.support.loopback import is_loopback

MAX_MESSAGE_BYTES = 16 * 2**20
_NONFATAL_ERROR_CODES = ("INVALID_JSON", "UNKNOWN_TYPE", "VALIDATION_ERROR", "EXECUTION_ERROR")


class ServerCapacityError(EpisodeRestartError):
    """A server at its connection limit."""


class EnvironmentCreationError(EpisodeRestartError):
    """A server's failure to create the environment for a connection."""


class UnserializableRejectionError(EpisodeRestartError):
    """An error of an action's custom validator. The stock server cannot serialize it, and closes the connection."""


class MessageRejectedError(RolloutError):
    """An error response that leaves the connection open."""

    def __init__(self, message: str, is_execution_error: bool = False, field_names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.is_execution_error = is_execution_error
        """Whether the request was well formed, and the environment raised an exception."""
        self.field_names = field_names
        """The top-level fields that failed validation."""


class ObservationResponse(NamedTuple):
    observation: dict[str, Any]
    reward: float | None
    done: bool


class _ConnectWithoutRedirects(connect):
    """A connector for tokens: older `websockets` releases forward Authorization on a cross-origin redirect."""

    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc


class Connection:
    def __init__(self, url: str, websocket: ClientConnection) -> None:
        self.url, self._websocket, self.opened_at = url, websocket, 0.0
        self.is_reusable = True
        """Whether the connection is open and has no pending request."""
        self.was_used = False

    @classmethod
    async def open(cls, url: str, token: str = "") -> Self:
        """Connect to `url`. Raise `EpisodeRestartError` if the server is unreachable or provides no environment."""
        parts = urlsplit(url)
        address = parts._replace(scheme=parts.scheme.replace("http", "ws"), path=f"{parts.path}/ws").geturl()
        # A server does not respond to pings while an environment blocks its event loop, so pings must not time out.
        options: dict[str, Any] = {"max_size": MAX_MESSAGE_BYTES, "ping_timeout": None, "compression": None}
        options["proxy"] = not is_loopback(parts.hostname or "") or None
        connector = _ConnectWithoutRedirects if token else connect
        try:
            connection = cls(url, await connector(address, additional_headers=make_auth_headers(token), **options))
        except (OSError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                advice = f"If it needs a token, set {TOKEN_VARIABLE} and list the URL in {TOKEN_URLS_VARIABLE}."
                advice = f"Check the token in {TOKEN_VARIABLE}." if token else advice
                raise EpisodeRestartError(f"{url} returned HTTP {error.response.status_code}. {advice}") from None
            raise EpisodeRestartError(f"{url} is unreachable: {str(error) or type(error).__name__}") from None
        try:
            await connection._send_request({"type": "state"})  # A server reports CAPACITY_REACHED after the handshake.
        except MessageRejectedError:
            pass
        except BaseException:
            connection.close()
            raise
        connection.opened_at = time.monotonic()
        return connection

    async def request_observation(self, message_type: str, data: dict[str, Any]) -> ObservationResponse:
        match await self._send_request({"type": message_type, "data": data}):
            case {"observation": dict(observation), **rest} if isinstance(rest.get("reward") or 0, int | float):
                return ObservationResponse(observation, rest.get("reward"), bool(rest.get("done")))  # type: ignore[arg-type]
            case other:
                raise RolloutError(f"{self.url} must respond to {message_type} with an observation, got {other!r:.200}")

    def close(self) -> None:
        """Close the transport with no handshake. The server frees the slot as soon as the connection ends."""
        self.is_reusable = False
        self._websocket.transport.close()

    async def _send_request(self, request: dict[str, Any]) -> Any:
        self.is_reusable = False
        try:
            with suppress(ConnectionClosed):  # The server may have sent an error before it closed the connection.
                await self._websocket.send(json.dumps(request))
            response = json.loads(await self._websocket.recv())
            response_type, data = response["type"], response["data"]
        except WebSocketException as error:
            raise EpisodeRestartError(f"the connection to {self.url} failed: {error}") from None
        except (ValueError, KeyError, TypeError):
            raise RolloutError(f"{self.url} did not send an OpenEnv message (JSON with `type` and `data`)") from None
        if response_type != "error":
            self.is_reusable = True
            return data
        code, message = data.get("code"), format_error(data)
        if code not in _NONFATAL_ERROR_CODES:
            default = (
                UnserializableRejectionError if "Unable to serialize unknown type" in message else EpisodeRestartError
            )
            error_classes = {"CAPACITY_REACHED": ServerCapacityError, "FACTORY_ERROR": EnvironmentCreationError}
            raise error_classes.get(code, default)(f"{self.url}: {message}")
        self.is_reusable = True
        field_names = [str(item["loc"][0]) for item in data.get("errors") or () if item.get("loc")]
        raise MessageRejectedError(message, is_execution_error=code == "EXECUTION_ERROR", field_names=field_names)
