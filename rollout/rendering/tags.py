"""Operations on the tags in a chat template's output, such as `<|end|>` and `[THINK]`."""

import re
from functools import cache

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
"""A pattern that also matches an unterminated string, so that a scan never repeats."""
_TAG_OR_CHARACTER = re.compile(f"{TAG.pattern}|.", re.DOTALL)


def remove_common_prefix(text: str, other: str) -> str:
    """Return `text` without the prefix that it shares with `other`. A tag is never split."""
    for match in _TAG_OR_CHARACTER.finditer(text):
        if not other.startswith(match[0], match.start()):
            return text[match.start() :]
    return ""


def slice_from_last_tag(text: str) -> str:
    """Return the stripped suffix of `text` that starts at its last tag, or an empty string if it has no tag."""
    return text[max((match.start() for match in TAG.finditer(text)), default=len(text)) :].strip()


@cache
def compile_literals(*literals: str, skip_strings: bool = False) -> re.Pattern[str]:
    """Return a pattern for any non-empty one of `literals`. With `skip_strings`, group 1 matches a JSON string."""
    return re.compile("|".join([f"({JSON_STRING})"] * skip_strings + [re.escape(text) for text in literals if text]))
