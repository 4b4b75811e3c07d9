"""JSON requests to an OpenAI-compatible server, and their retries, for the policy, the judge and the teacher."""

import asyncio
import random
import urllib.request
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import orjson
from yarl import URL

from envs.support.auth import make_auth_headers
from envs.support.loopback import is_loopback
from rollout.policy.openai.protocol import RetryableResponseError

INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 60

type FailureHandler = Callable[[Exception, int], float]
"""Takes a transient error and the attempt's number, from 1. It returns the maximum backoff in seconds, or raises."""


def create_session(url: URL, api_key: str, timeout: float) -> aiohttp.ClientSession:
    """Return a session whose requests to `url` may take `timeout` seconds each. The caller limits their concurrency."""
    return aiohttp.ClientSession(
        headers={"Content-Type": "application/json"} | make_auth_headers(api_key),
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
        connector=aiohttp.TCPConnector(limit=0),
        proxy=_find_proxy(url),
    )


async def fetch_json(
    session: aiohttp.ClientSession, url: URL, payload: bytes | None
) -> tuple[aiohttp.ClientResponse, Any]:
    """POST `payload` to `url`, or GET it if that is None. Return the response and its body: JSON, or else text."""
    method = "GET" if payload is None else "POST"
    # A redirect could send the payload or the API key to a host that the user did not configure.
    async with session.request(method, url, data=payload, allow_redirects=False) as response:
        content = await response.read()
    try:
        return response, orjson.loads(content)
    except orjson.JSONDecodeError:
        return response, content.decode(errors="replace")


async def retry_request[T](send_request: Callable[[], Awaitable[T]], handle_failure: FailureHandler) -> T:
    """Return the result of `send_request`. Retry it with exponential backoff until `handle_failure` raises."""
    attempt, backoff = 1, INITIAL_BACKOFF_SECONDS
    while True:
        try:
            return await send_request()
        except (aiohttp.ClientError, TimeoutError, RetryableResponseError) as error:
            failure = error  # Handled outside this block, since a chained exception could print a secret.
        await asyncio.sleep(min(handle_failure(failure, attempt), backoff * random.uniform(0.5, 1)))
        attempt, backoff = attempt + 1, min(2 * backoff, MAX_BACKOFF_SECONDS)


def _find_proxy(url: Any) -> str | None:
    """Return the proxy for `url` from the environment variables. aiohttp would repeat this lookup for every request."""
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.host):
        return None
    return urllib.request.getproxies().get(url.scheme)
