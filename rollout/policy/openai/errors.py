"""Parsing and classification of the error responses of the chat completions protocol."""

import re
from typing import Any, NamedTuple

CONTEXT_OVERFLOW_PATTERN = re.compile(
    "context.(length|window|size)|maximum (context|model|allowed) len|(prompt|input) is too long|token count.*exceeds",
    re.I,
)
_BILLING_CODE_PATTERN = re.compile(
    r"\b(insufficient_quota|credit_balance_exhausted|\w+_spend_limit_exceeded|organization_usage_limit_exceeded"
    r"|billing_hard_limit_reached|billing_not_active|budget_exceeded)\b"
)
_UNSUPPORTED_PATTERN = re.compile(
    r"unsupported|(not|n't) (be )?(support|allowed|permitted)|unrecognized|unknown (param|field)|deprecated"
    r"|only (\S+ ){1,4}(is allowed|be set to)",
    re.I,
)
_ADAPTABLE_FIELD_PATTERN = re.compile(r"\b(max_tokens|max_completion_tokens|temperature)\b")


class ErrorResponse(NamedTuple):
    http_status: int
    """The response's status, or the code of an error embedded in an HTTP 200 response."""
    message: str
    effective_status: int
    """The standard status for this kind of error, such as 402 for any billing error."""


def parse_error(http_status: int, body: Any) -> ErrorResponse | None:
    """Return the error of a response, or None. Gateways embed some errors in an HTTP 200 `body` or its first choice."""
    error = (body.get("error") or _get_choice_error(body)) if isinstance(body, dict) else None
    if http_status == 200 and isinstance(body, dict) and not error:
        return None
    detail = error or body
    if not isinstance(detail, dict):
        detail = {"message": str(detail) or "empty response"}
    code, error_type = detail.get("code"), detail.get("type")
    metadata = detail["metadata"] if isinstance(detail.get("metadata"), dict) else {}
    cause = metadata.get("raw")  # OpenRouter's top-level message only states that its provider failed.
    message = str(detail.get("message") or detail) + f": {cause}" * bool(cause) + f" ({code})" * isinstance(code, str)
    is_embedded = http_status == 200
    if is_embedded:
        http_status = int(str(code)) if re.fullmatch("[45][0-9][0-9]", str(code)) else 502

    if metadata.get("limit_source") == "openrouter_in_flight_budget":  # It clears as requests finish.
        effective_status = 429
    elif _BILLING_CODE_PATTERN.search(f"{error_type} {message}"):
        effective_status = 402
    elif http_status >= 500 and (
        error_type == "exceed_context_size_error"  # Older builds of llama.cpp send it with status 500.
        or (is_embedded and error and CONTEXT_OVERFLOW_PATTERN.search(message))
        or (error and find_unsupported_field(message))
    ):
        effective_status = 400
    else:
        effective_status = 404 if http_status < 400 or http_status == 405 else http_status
    return ErrorResponse(http_status, message, effective_status)


def find_unsupported_field(message: str) -> str | None:
    """Return the field that `message` reports as unsupported, if it is `temperature` or a token limit."""
    match = _ADAPTABLE_FIELD_PATTERN.search(message)
    if match and _UNSUPPORTED_PATTERN.search(message) and not CONTEXT_OVERFLOW_PATTERN.search(message):
        return match[0]
    return None


def _get_choice_error(body: dict[str, Any]) -> Any:
    try:
        return body["choices"][0].get("error")
    except (AttributeError, LookupError, TypeError):
        return None
