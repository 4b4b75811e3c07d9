import traceback

import pytest

from envs.agent_crashes import is_caused_by_model


@pytest.mark.parametrize(
    "log",
    [
        "Traceback (most recent call last):\n  File ...\njson.decoder.JSONDecodeError: Expecting value",
        "agents.exceptions.MaxTurnsExceeded: Max turns (10) exceeded",
        "agents.exceptions.ModelBehaviorError: Tool foo not found in agent",
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for Call\nname\n  Field required",
        "AttributeError: 'NoneType' object has no attribute 'group'",
        "KeyError: 'city'",
        "ValueError: unknown action 'the service is down'",
        "  | ExceptionGroup: unhandled errors\n    | IndexError: list index out of range\n    +------",
        "SyntaxError: Unexpected token 'x'\n    at JSON.parse (<anonymous>)\n\nNode.js v26.0.0",
        "Starting\nReached the maximum number of steps.",
        "openai.BadRequestError: Error code: 400 - {'code': 'context_length_exceeded'}",
    ],
)
def test_error_on_invalid_output_or_budget_is_attributed_to_model(log):
    assert is_caused_by_model(log)


@pytest.mark.parametrize(
    "log",
    [
        "",
        "Segmentation fault",
        "RuntimeError: the database is down",
        "ModuleNotFoundError: No module named 'tools'",
        "KeyError: 'SEARCH_API_KEY'",
        "AttributeError: module 'os' has no attribute 'x'",
        "openai.BadRequestError: Error code: 400 - n must be 1",
        "TypeError: fetch failed\n    at node:internal",
        "TypeError: request failed: getaddrinfo EAI_AGAIN search.local",
        "ConnectionRefusedError: [Errno 111]\n\nDuring handling of the above exception:\n\nValueError: no result",
        "ValueError: handled\nOSError: [Errno 28] No space left on device",
        "  File ...\n    run(max_turns=3)\nNameError: name 'run' is not defined",
        "RuntimeError: the search API's usage limit is exhausted",
        "requests.exceptions.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
    ],
)
def test_other_error_is_not_attributed_to_model(log):
    assert not is_caused_by_model(log)


def format_exception_chain(*names):
    """Return the traceback of exceptions with the class `names`, each of which causes the next."""
    cause = None
    for name in names:
        try:
            raise type(name, (Exception,), {})("first line\nsecond line") from cause
        except Exception as error:
            cause = error
    return "".join(traceback.format_exception(cause)), "".join(traceback.format_exception(ExceptionGroup("", [cause])))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("KeyError", "Exception"), False),
        (("KeyError", "ServiceUnavailable"), False),
        (("ReadTimeout", "ValueError"), False),
        (("TimeoutExpired", "ValueError"), False),
        (("HTTPStatusError", "KeyError"), False),
        (("URLError", "TypeError"), False),
        (("UnknownAction", "ValueError"), True),
        (("UsageLimitExceeded",), True),
    ],
)
def test_every_exception_of_a_chain_is_recognized_whatever_its_name(names, expected):
    assert list(map(is_caused_by_model, format_exception_chain(*names))) == [expected, expected]
