"""The HTTP client of a teacher's vLLM server: authentication, concurrency and retries."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import aiohttp
import orjson
from yarl import URL

from envs.errors import InputError, RolloutError
from envs.support.coroutines import gather_or_cancel, run_in_thread
from envs.support.redaction import mask_secrets
from rollout.policy.openai.errors import parse_error
from rollout.policy.openai.protocol import RetryableResponseError
from rollout.policy.openai.transport import create_session, fetch_json, retry_request
from rollout.policy.validation import read_api_key
from rollout.settings import PolicySettings

API_KEY_VARIABLE = "ROLLOUT_TEACHER_API_KEY"
_MAX_REQUESTS = 32
_TIMEOUT_SECONDS = 600

type Body = dict[str, Any] | None
"""The JSON of a POST request, or None for a GET request."""

log = logging.getLogger(__name__)


class TeacherClient:
    def __init__(self, base_url: URL, outage_seconds: float) -> None:
        """Prepare requests to `base_url`, which ends in `/v1`."""
        self._base_url = base_url
        self.outage_seconds = outage_seconds
        """The time for which a failing request is retried."""
        variable = API_KEY_VARIABLE if os.environ.get(API_KEY_VARIABLE, "").strip() else None
        self._api_key = read_api_key(PolicySettings(base_url=str(base_url), api_key_env=variable))

    def send_requests[T](self, path: str, bodies: Sequence[Body], parse: Callable[[Any, Any], T]) -> list[T]:
        """Send `bodies` to `path`, relative to the base URL, and return `parse(body, response)` of each."""
        url = (self._base_url / path).with_query(self._base_url.query)

        async def send_all() -> list[T]:
            slots = asyncio.Semaphore(_MAX_REQUESTS)
            async with create_session(url, self._api_key, _TIMEOUT_SECONDS) as session:

                async def send_one(body: Body) -> T:
                    async with slots:
                        response = await self._send_with_retries(session, url, body)
                    try:
                        return parse(body, response)
                    except (LookupError, TypeError, ValueError) as error:
                        raise InputError(
                            f"trainer.teacher: the response of {url} is not that of a vLLM server "
                            f"({type(error).__name__}: {mask_secrets(str(error), [self._api_key]):.200})."
                        ) from None

                return await gather_or_cancel(map(send_one, bodies))

        return run_in_thread(send_all())

    async def _send_with_retries(self, session: aiohttp.ClientSession, url: URL, body: Body) -> Any:
        deadline = 0.0

        def handle_failure(error: Exception, _: int) -> float:
            nonlocal deadline
            reason = mask_secrets(str(error) or type(error).__name__, [self._api_key])
            deadline = deadline or time.monotonic() + self.outage_seconds
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise RolloutError(
                    f"trainer.teacher has been unavailable for {self.outage_seconds:g} s: {reason}\n"
                    "Rerun the command once the server responds."
                )
            log.warning("The teacher is unavailable, so its request is retried: %s", reason)
            return remaining_seconds

        return await retry_request(partial(self._send_request, session, url, body), handle_failure)

    async def _send_request(self, session: aiohttp.ClientSession, url: URL, body: Body) -> Any:
        response, result = await fetch_json(session, url, None if body is None else orjson.dumps(body))
        if not (error := parse_error(response.status, result)):
            return result
        text = f"HTTP {error.http_status}: {' '.join(mask_secrets(error.message, [self._api_key]).split()):.300}"
        if error.effective_status >= 500 or error.effective_status in (408, 429):
            raise RetryableResponseError(text)
        hints = {
            401: f"\nSet the API key in the environment variable {API_KEY_VARIABLE}.",
            404: "\nThe teacher must be a vLLM server, whose URL usually ends in /v1.",
        }
        raise InputError(f"trainer.teacher: {url} returned {text}{hints.get(error.effective_status, '')}")
