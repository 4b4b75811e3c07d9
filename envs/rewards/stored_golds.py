"""The gold of a worked solution, as release 0.1.0 read it. A run that it stored identifies its tasks by those golds."""

import re

from envs.rewards.markup import strip_markup

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(?!\})")
_BRACE = re.compile(r"\\.|[{}]")
_LABEL = re.compile(
    r"""  \banswer \*{0,2} [ ]? :
        | \bthe [ ] (?: (?:final|correct) [ ] )? answer [ ] is \b (?! [ ] (?:correct|right|wrong|incorrect|not) \b )
        | ^ [#* ]{1,9} (?:final [ ])? answer [* ]{0,3} $
        | (?<!\#) \#{4} (?= [ ]* [-$]{0,2} \d [^\s#]*+ [ ]*+ $ | [^#\n]*+ \s*+ \Z )  # elsewhere, it is a heading
        | ^ [* ]{0,4} (?-i:A) \*{0,2} : (?! .*+ \s*+ \*{0,2} B \*{0,2} : )         # before B:, it is an option
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_LINE = re.compile(r"(?:[\s:]|\*++(?=\s)|(?<=\n)-(?= )|\$\$|\\\[|```\w*\r?\n)*+(.*)")
# A full stop after a short word, as in St. Louis, does not end the sentence.
_EXPLANATION = re.compile(r"(?:(?<=[\d$*})%])|(?<=[a-z]{3}))\. [A-Z]|,? (?:because|since) ")


def find_stored_gold(text: str) -> str | None:
    """Return the content of the last box or answer label in `text`, without markup.

    Return None if there is neither, and an empty string if `text` ends before the answer is complete.
    """
    box, label = _find_last_match(_BOX, text), _find_last_match(_LABEL, text)
    if box:
        end = _find_closing_brace(text, box.end())
        if not label or label.start() < (end or box.end()):
            return strip_markup(text[box.end() : end]) if end else ""
    line = label and _LINE.match(text, label.end())
    return strip_markup(_EXPLANATION.split(line[1], maxsplit=1)[0]) if line else None


def _find_last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None
