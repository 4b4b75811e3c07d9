"""Removal of Markdown and LaTeX formatting that does not affect an answer's value."""

import re

_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
_REPLACEMENTS = {
    **dict.fromkeys(["$", "`", r"\$", r"\(", r"\)", r"\[", r"\]", r"\!", r"\left", r"\right", r"\displaystyle"], ""),
    **dict.fromkeys([r"\,", r"\;", "\\ ", r"\quad"], " "),
    **dict.fromkeys([r"\dfrac", r"\tfrac"], r"\frac"),
    **dict.fromkeys([r"^\circ", r"^{\circ}"], "°"),
    "{,}": ",",
    r"\%": "%",
    r"\{": "{",
    r"\}": "}",
    "\N{MINUS SIGN}": "-",
}
_TOKEN = re.compile(r"\{,\}|\^\\circ|\^\{\\circ\}|\\[a-zA-Z]+|\\.|[$`\N{MINUS SIGN}]")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)\\,(?=\d{3})")
# Stars between two operands, as in 2**3 and 2 * 3, are arithmetic.
_EMPHASIS = re.compile(r"(?<![\w)*])\*{1,3}(?=[^\s*])|(?<=[^\s*])\*{1,3}(?![\w(*])")


def strip_markup(text: str) -> str:
    r"""Return `text` without markup: `**$9{,}500\text{ m}$**.` becomes `9,500 m`."""
    text = _TEXT_COMMAND.sub(r" \1 ", _THOUSANDS_SPACE.sub("", _EMPHASIS.sub("", text)))
    text = _TOKEN.sub(lambda token: _REPLACEMENTS.get(token[0], token[0]), text)
    return " ".join(text.split()).rstrip(". ")
