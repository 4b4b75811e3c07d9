"""Recognition of an infrastructure failure in the text of a tool error, or of an agent's exception."""

import re

_ERROR_CODES = r"\b(ECONN[A-Z]+|ETIMEDOUT|ENETUNREACH|EAI_AGAIN|ENOSPC|ENOMEM|EMFILE)\b"
_OUTAGE_PHRASE = re.compile(
    r"connection (refused|reset|aborted|timed out|closed)|connection attempts failed|fetch failed|socket hang up"
    r"|(could not|cannot|failed to|unable to) connect|network is unreachable|temporary failure in name resolution"
    r"|\b(Connect(ion)?\w*Error|(Connect|Read|Pool)Timeout\w*|MemoryError|RateLimitError)\b"
    rf"|{_ERROR_CODES}"
    r"|no space left|out of memory|too many (open files|requests|connections)|rate.?limit|quota exceeded"
    r"|(service|server|backend|database|temporarily)( is)? (unavailable|down|overloaded)"
    r"|internal server error|bad gateway|gateway time-?out|invalid api.?key|\b401\W+unauthorized"
    r"|\b(http|status|status.code|api error|server error)( error)?\W+(401|429|5\d\d)\b",
    re.IGNORECASE,
)
_OUTAGE_EXCEPTION = re.compile(
    r"\w*(Connect|Memory|RateLimit|InternalServer|Authentication|Permission|Import|ModuleNotFound|OS)\w*Error\b"
    r"|\w*Timeout|(URL|HTTP\w*|ClientResponse)Error\b"
    rf"|\w+: (fetch failed|.*{_ERROR_CODES})"
    r"|KeyError: '[A-Z\d]+(_[A-Z\d]+)+'$"  # An environment variable that the sandbox hides.
)


def reports_outage(error_text: str, arguments_text: str) -> bool:
    """Return whether `error_text` reports a failed connection, exhausted resources, or HTTP status 401, 429 or 5xx.

    A phrase that is also in `arguments_text` does not count: the model must not escape a penalty by having it echoed.
    """
    error_text, arguments_text = (" ".join(text.lower().split()) for text in (error_text, arguments_text))
    return any(match[0] not in arguments_text for match in _OUTAGE_PHRASE.finditer(error_text))


def is_outage_exception(line: str) -> bool:
    """Return whether `line`, an exception's class name and message, reports a failure of an agent's infrastructure.

    The phrases of `reports_outage` do not count, since the message may quote the model's output.
    """
    return bool(_OUTAGE_EXCEPTION.match(line))
