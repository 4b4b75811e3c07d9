"""The JSON action: exactly one object, whose only key is `answer`, with a string value."""

import json

from envs.messages import THINK_CLOSE, THINK_OPEN
from envs.tasks import Task

ANSWER_FORMAT = '{"answer": "..."}'

# Objects decode to tuples of pairs, which keeps a repeated key visible.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


class InvalidAnswerError(ValueError):
    """A completion without a valid answer. The message is model input, so it is short and fixed."""


def format_gold_answer(task: Task) -> str:
    return json.dumps({"answer": task.gold})


def extract_json_answer(content: str) -> str:
    """Return the answer in `content`, a completion without its reasoning, or raise `InvalidAnswerError`."""
    text = content.strip()
    if not text:
        raise InvalidAnswerError("Empty reply")
    if text.startswith(THINK_OPEN) and THINK_CLOSE not in text:
        raise InvalidAnswerError("Unclosed think block")
    if text.startswith("```"):
        raise InvalidAnswerError("Code fence not allowed")
    start = text.find("{")
    if start < 0:
        raise InvalidAnswerError("No JSON object")
    try:
        pairs, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        raise InvalidAnswerError("Invalid JSON") from None
    if text[end:].lstrip(", \t\r\n").startswith("{"):
        raise InvalidAnswerError("More than one object")
    if start > 0 or end < len(text):
        raise InvalidAnswerError("Text around the object")
    keys = [key for key, _ in pairs]
    if "answer" not in keys:
        raise InvalidAnswerError("No answer key")
    if set(keys) != {"answer"}:
        raise InvalidAnswerError("Other keys not allowed")
    if len(keys) > 1:
        raise InvalidAnswerError("Repeated key")
    answer = pairs[0][1]
    if not isinstance(answer, str):
        raise InvalidAnswerError("Answer not a string")
    return answer
