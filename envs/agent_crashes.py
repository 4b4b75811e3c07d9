"""Attribution of an agent's crash: to the model's output, which is scored, or to anything else, which is no reward.

Dropping the episodes in which the model derails its agent would never penalize that behavior, and would drop their
groups too. Only recognized errors count as the model's, so that an unknown cause is never a reward.
"""

import re

from envs.external_tools.outages import is_outage_exception

MAX_LOG_BYTES = 4000

# In a Python traceback, the line after the frames is an exception whatever its name. Elsewhere the name must show it.
_EXCEPTION_LINE = re.compile(
    r"^(?:  File .*\n(?: .*\n)*+"
    r"| *(?=(?:\w+\.)*(?:[A-Z]\w*(?:Error|Exception|Exceeded|Behavior|Iteration)|Error)(?::|$)))"
    r"(?:[\w<>]+\.)*(\w+(?:: .*)?)$",
    re.M,
)
_EXCEPTION_GROUP_MARGIN = re.compile(r"^ *\| ", re.M)
_SERVICE_ERROR_PAGE = "requests.exceptions.JSONDecodeError"
"""The error for an HTTP response that is not JSON, which a model's reply cannot cause."""
_INVALID_OUTPUT = re.compile(r"(FormatError|ModelBehaviorError|OutputParserException|UnexpectedModelBehavior)\b")
_INVALID_OUTPUT_OR_BUG = re.compile(
    r"(Value|JSONDecode|Validation|Key|Index|Type|Syntax|ZeroDivision)Error\b"
    r"|StopIteration\b|AttributeError: '(NoneType|list|str|int|dict)'"
)
_EXHAUSTED_BUDGET = re.compile(
    r"(?i)max(imum)?[ _-]?(number of )?(turns|steps|iterations)|(turn|step|iteration)[ _-]?limit"
    r"|UsageLimitExceeded|GraphRecursionError|context[ _-]?(length|window)|prompt is too long"
)


def is_caused_by_model(log: str, *, is_agent_verified: bool = True) -> bool:
    """Return whether `log`, a traceback or standard error, ends with an error that bad model output causes.

    Unless `is_agent_verified`, an error that a bug in the agent raises too, such as `KeyError`, does not count.
    """
    errors = _EXCEPTION_LINE.findall(_EXCEPTION_GROUP_MARGIN.sub("", log))
    if _SERVICE_ERROR_PAGE in log or any(map(is_outage_exception, errors)):
        return False
    last_error = errors[-1] if errors else log.strip().rpartition("\n")[2]
    if _INVALID_OUTPUT.match(last_error) or _EXHAUSTED_BUDGET.search(last_error):
        return True
    return is_agent_verified and bool(_INVALID_OUTPUT_OR_BUG.match(last_error))
