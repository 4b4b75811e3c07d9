"""The client for an OpenAI-compatible endpoint. A run has one, so that its limits apply across all workers."""

import asyncio
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import aiohttp
import orjson
from yarl import URL

from envs.errors import EpisodeError, InputError
from envs.support.redaction import Redactor, mask_secrets
from rollout.cost_limit import CostLimit
from rollout.policy.base import PolicySpec
from rollout.policy.openai.errors import CONTEXT_OVERFLOW_PATTERN, ErrorResponse, find_unsupported_field, parse_error
from rollout.policy.openai.protocol import (
    ContentFilterError,
    RetryableResponseError,
    Usage,
    build_request_fields,
    parse_response,
    parse_usage,
)
from rollout.policy.openai.transport import create_session, fetch_json, retry_request
from rollout.types import EndpointRequest, EndpointResponse, EndpointStatus

MAX_ATTEMPTS = 10
_MAX_CONNECT_ATTEMPTS = 3
_TIMEOUT_SECONDS = 1800
_ALTERNATE_LIMIT_FIELDS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_FATAL_STATUS_HINTS = {
    401: "Check the key in the environment variable {variable}.",
    402: "The account is out of credit, or has reached its spending limit.",
    404: "Check policy.model and policy.base_url, which usually ends in /v1.",
}


class _RequestRejectedError(Exception):
    """A rejection of a request that a retry would not change."""


class OpenAIPolicy:
    def __init__(self, spec: PolicySpec, cost_limit: CostLimit | None = None) -> None:
        """Create the client. `cost_limit` is an account that it shares with other clients."""
        self._settings = settings = spec.settings
        api_key, self._cost_limit = spec.api_key, cost_limit or CostLimit(settings.max_cost, spec.spent)
        base_url = URL(settings.base_url or "")
        self._url = (base_url / "chat/completions").with_query(base_url.query)
        self._fields = build_request_fields(settings, spec.sampling)
        self._max_tokens = _get_token_limit(self._fields)
        self._has_renamed_limit = False
        self._is_default_temperature = "temperature" not in {*spec.sampling.model_fields_set, *settings.extra_body}
        redactor = Redactor()
        redactor.redact_value(self._fields, ["extra_body"])
        self._secrets = [api_key, *redactor.secrets]
        self._session = create_session(base_url, api_key, _TIMEOUT_SECONDS)
        self._request_slots = asyncio.Semaphore(settings.max_requests)
        self._retry_after_time = 0.0
        self._has_succeeded = False
        self._probe_lock = asyncio.Lock()
        self._fatal_error: InputError | None = None
        self._last_error: str | None = None
        self._pending_warning: str | None = None

    async def generate(self, request: EndpointRequest) -> EndpointResponse | str:
        """Return the completion for `request`, or the endpoint's error message if the context overflowed."""
        async with self._request_slots:
            try:
                return await self._send_request(request)
            except _RequestRejectedError as rejection:
                await self._probe_settings(request)
                if CONTEXT_OVERFLOW_PATTERN.search(str(rejection)):
                    return str(rejection)
                raise EpisodeError(f"The endpoint rejected a request: {rejection}") from None

    def get_endpoint_status(self) -> EndpointStatus:
        """Return the total cost and the latest error, and clear that error."""
        last_error, self._pending_warning, self._last_error = self._pending_warning or self._last_error, None, None
        return EndpointStatus(self._cost_limit.spent, last_error)

    async def close(self) -> None:
        await self._session.close()

    async def _probe_settings(self, request: EndpointRequest) -> None:
        """Distinguish an invalid setting from an invalid task by resending `request` with a minimal prompt."""
        async with self._probe_lock:
            if not self._has_succeeded:
                try:
                    await self._send_request(request._replace(messages=b'[{"role":"user","content":"Say OK."}]'))
                except _RequestRejectedError as rejection:
                    raise self._record_fatal_error(f"The endpoint rejects every request: {rejection}") from None

    async def _send_request(self, request: EndpointRequest) -> EndpointResponse:
        """Send `request`, and resend it whenever a rejection changes the request fields."""
        while True:
            fields = self._fields
            try:
                return await self._send_with_retries(request, fields)
            except _RequestRejectedError as rejection:
                # Another request may have adapted the fields while this one was in flight.
                if fields is self._fields and not self._adapt_fields(str(rejection)):
                    if request.max_tokens is None:
                        raise
                    # An agent that was written for a larger model may request more tokens than this one allows.
                    request = request._replace(max_tokens=None)
            except ContentFilterError as error:
                raise EpisodeError(f"The endpoint's content filter blocked the completion: {error}") from None

    def _adapt_fields(self, rejection: str) -> bool:
        """Rename the token limit or drop the default temperature if `rejection` names it. Return whether it did.

        A deployment or a gateway can give a model any name, so the name does not determine the supported fields.
        """
        name = find_unsupported_field(rejection)
        if name is None or self._fields.get(name) is None:
            return False
        if name == "temperature":
            if self._has_succeeded:  # The model has accepted it before, so the request is the cause.
                return False
            if not self._is_default_temperature:
                raise self._record_fatal_error(
                    f"The model does not accept temperature {self._fields[name]}: {rejection}\n"
                    "Remove sampling.temperature and policy.extra_body.temperature to use the model's default."
                )
            self._pending_warning = f"the model rejects the default temperature ({self._fields[name]}); omitting it"
            self._fields = self._fields | {name: None}
        elif self._has_renamed_limit:
            return False
        else:
            self._has_renamed_limit = True
            alternate = _ALTERNATE_LIMIT_FIELDS[name]
            self._fields = self._fields | {name: None, alternate: self._fields.get(alternate) or self._fields[name]}
        return True

    async def _send_with_retries(self, request: EndpointRequest, fields: dict[str, Any]) -> EndpointResponse:
        body = {**fields, "messages": orjson.Fragment(request.messages)}
        if request.max_tokens and request.max_tokens < (self._max_tokens or math.inf):
            name = max(filter(fields.__contains__, _ALTERNATE_LIMIT_FIELDS), key=lambda name: bool(fields[name]))
            body[name] = request.max_tokens
        if request.tools:
            body["tools"] = orjson.Fragment(request.tools)
        payload = orjson.dumps({name: value for name, value in body.items() if value is not None})
        return await retry_request(partial(self._post_request, payload, _get_token_limit(body)), self._handle_failure)

    def _handle_failure(self, error: Exception, attempt: int) -> float:
        """The `FailureHandler`, which limits the number of attempts and not the backoff."""
        self._last_error = reason = mask_secrets(str(error) or type(error).__name__, self._secrets)
        is_unreachable = isinstance(error, aiohttp.ClientConnectorError) and not self._has_succeeded
        if is_unreachable and attempt >= _MAX_CONNECT_ATTEMPTS:
            raise self._record_fatal_error(f"Cannot connect to policy.base_url: {reason}")
        if attempt == MAX_ATTEMPTS:
            raise EpisodeError(f"The endpoint failed {MAX_ATTEMPTS} times: {reason}", retryable=True)
        return math.inf

    async def _wait_until_ready(self) -> None:
        """Wait until the endpoint's Retry-After delay has passed. Raise after a fatal error or at the cost limit."""
        while not self._fatal_error and (delay := self._retry_after_time - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        if self._fatal_error:
            raise InputError(str(self._fatal_error))
        self._cost_limit.raise_if_reached()

    async def _post_request(self, payload: bytes, max_tokens: int | None) -> EndpointResponse:
        await self._wait_until_ready()
        response, body = await fetch_json(self._session, self._url, payload)
        usage = parse_usage(body)
        cost = self._compute_cost(usage)
        self._cost_limit.spent += cost or 0  # Unusable responses are billed too.
        if error := parse_error(response.status, body):
            raise self._classify_error(error, response.headers)
        result = parse_response(body, usage, cost or 0.0, max_tokens)
        if cost is None and self._settings.max_cost is not None:
            detail = "no cost. Set policy.input_price and policy.output_price" if usage else "no usage"
            raise self._record_fatal_error(f"Cannot enforce policy.max_cost: the endpoint reports {detail}.")
        self._has_succeeded = True
        return result

    def _compute_cost(self, usage: Usage | None) -> float | None:
        """Return the cost that `usage` reports, else its cost at the configured prices, else None."""
        settings = self._settings
        if usage and usage.cost is not None:
            return usage.cost
        if usage and settings.input_price is not None and settings.output_price is not None:
            return (usage.prompt_tokens * settings.input_price + usage.sampled_tokens * settings.output_price) / 1e6
        return None

    def _classify_error(self, error: ErrorResponse, headers: Mapping[str, str]) -> Exception:
        """Return the exception for `error`: fatal, rejected or retryable. Record any retry delay in `headers`."""
        text = f"HTTP {error.http_status}: {' '.join(mask_secrets(error.message, self._secrets).split())[:500]}"
        status, should_retry = error.effective_status, headers.get("x-should-retry")
        if status in _FATAL_STATUS_HINTS and should_retry != "true":
            variable = self._settings.api_key_variable or "named by policy.api_key_env: no key was sent"
            hint = _FATAL_STATUS_HINTS[status].format(variable=variable)
            return self._record_fatal_error(f"The endpoint returned {text}\n{hint}")
        if status < 500 and status not in (408, 409, 425, 429) and should_retry != "true":
            return _RequestRejectedError(text)
        # Rate limits apply to the account, so the delay applies to every request.
        self._retry_after_time = max(self._retry_after_time, time.monotonic() + (delay := parse_retry_after(headers)))
        if should_retry == "false":
            return _RequestRejectedError(text)
        return RetryableResponseError(text + f" (retry after {delay:.0f} s)" * (delay >= 1))

    def _record_fatal_error(self, message: str) -> InputError:
        """Return an error with `message`, and record it so that no further request is sent."""
        self._fatal_error = InputError(message)
        return self._fatal_error


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the retry delay in `headers` in seconds, or 0 if there is none."""
    for name, units_per_second in (("retry-after-ms", 1000), ("Retry-After", 1)):
        value = headers.get(name, "").strip()
        if re.fullmatch(r"\d{1,9}(\.\d+)?", value):
            return float(value) / units_per_second
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0


def _get_token_limit(fields: dict[str, Any]) -> int | None:
    return fields.get("max_tokens") or fields.get("max_completion_tokens")
