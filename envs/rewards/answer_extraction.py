"""Extraction of the final answer from free text, in time linear in its length."""

import re
from contextlib import suppress
from itertools import pairwise

from envs.rewards.json_answer import InvalidAnswerError, extract_json_answer
from envs.rewards.markup import strip_markup

MAX_BARE_CHARACTERS = 60
MAX_BARE_WORDS = 3

# An endpoint and `rollout grade` have no chat template that separates reasoning, and a prompt may request its own tags.
_REASONING_TAG = r"(?:think(?:ing)?|reasoning|seed:think)"
_REASONING_START = re.compile(rf"<{_REASONING_TAG}>|\[THINK\]|<\|channel(?:>thought|\|>analysis)|<\|START_THINKING\|>")
_REASONING_END = re.compile(
    rf"</{_REASONING_TAG}>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>|<\|END_THINKING\|>"
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{(?!\})| (?P<unbraced>-?[\d.,/]*\d(?=[\s$]|\.(?!\d)|\\[)\]]|\Z)))")
_BRACE = re.compile(r"\\.|[{}]")
# The text between two boxes of one answer, after removing markup.
_BOX_SEPARATOR = re.compile(r"(?:[,;(]? ?(?:[,;]|and|或|和|or(?:,? [a-z]+){0,3},?) ?(?:\w+ ?= ?)?)?", re.IGNORECASE)
_LABEL = re.compile(
    r"""(?= [atmof\#答] | ^ )  # This lookahead halves the scan time.
    (?:   \banswer \*{0,2} [ ]? [:\uff1a]
        | (?P<phrase> \b (?: (?:the|my|our) [ ] (?: (?:final|correct|best) [ ] )? | final [ ] ) answer [ ] is \b )
          (?! [ ] (?:correct|right|wrong|incorrect|not|verified|confirmed) \b )
        | \b the [ ] correct [ ] (?:option|choice) [ ] is \b
        | 答案 (?: [是为] \uff1a? | [:\uff1a] )
        | ^ [#* ]{1,9} (?:final [ ])? answer [* ]{0,3} $
        | (?<!\#) \#{4} (?= [ ]* [-$]{0,2} \d [^\s#]*+ [ ]*+ $ | [^#\n]*+ \s*+ \Z )  # elsewhere, it is a heading
        | ^ [* ]{0,4} (?-i:A) \*{0,2} : (?! .*+ \s*+ \*{0,2} B \*{0,2} : )         # before B:, it is an option
    )""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_DESCRIPTION = re.compile(r" [a-z]+ [a-z][a-z ,'-]{0,200}+(?:[.!]|$)", re.MULTILINE)
_LINE = re.compile(r"(?:[\s:]|\*++(?=\s)|(?<=\n)-(?= )|\$\$|\\\[|```\w*\r?\n)*+((?s:.{0,20}\\begin\{.*\\end\{)?.*)")
# A full stop after a short word, as in St. Louis, does not end the sentence.
_EXPLANATION = re.compile(r"(?:(?<=[\d$*})%])|(?<=[a-z]{3}))\. [A-Z]|,? \(?(?:because|since) |, (?:which|not|so) |。")
_RETRACTION = re.compile(
    r"""(?<=\S) [.,] [ ] or [ ] (?:maybe|perhaps|possibly) \b
      | \b (?: (?:that|this) (?:[ ]answer)? (?:'s|[ ]is|[ ]was) [ ]
               (?:wrong|incorrect|not[ ](?:right|correct)|a[ ]mistake)
             | I [ ] (?:was[ ]wrong|made[ ](?:a[ ]mistake|an[ ]error)) | scratch[ ]that | correction:
             | (?:no|wait|actually|sorry) ,? [ ] it (?:'s|[ ]is|[ ]should[ ]be) [ ] [-$]? \d )""",
    re.VERBOSE | re.IGNORECASE,
)
_DIGIT = re.compile(r"\d")
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,}")


def extract_text_answer(content: str) -> str:
    """Return the final answer in the free text `content`, without markup, or raise `InvalidAnswerError`."""
    return strip_markup(extract_raw_answer(content))


def extract_raw_answer(content: str) -> str:
    """Return the final answer in `content` with its markup, and a box as `$...$`, or raise `InvalidAnswerError`."""
    # A chat template may open the think block itself, so the completion may have only the closing tag.
    text = _REASONING_END.split(content)[-1].strip()
    if not text:
        raise InvalidAnswerError("Empty reply")
    if _REASONING_START.search(text):
        raise InvalidAnswerError("Unclosed think block")
    if text.startswith("{"):
        # Quant Desk's generated prompts request the JSON action in both modes.
        with suppress(InvalidAnswerError):
            return extract_json_answer(text)
    answer, end = _locate_answer(text) or (text if _is_bare_answer(text) else "", len(text))
    if not (_DIGIT.search(answer) or strip_markup(answer)) or _RETRACTION.search(text, end):
        raise InvalidAnswerError("No final answer")
    return answer


def find_marked_answer(text: str) -> str | None:
    """Return the content of the last box, answer tag or answer label in `text`, without markup.

    Return None if there is none, and an empty string if `text` ends before the answer is complete.
    """
    located = _locate_answer(text)
    return strip_markup(located[0]) if located else None


def _locate_answer(text: str) -> tuple[str, int] | None:
    """Return the last marked answer in `text`, and the index of its end."""
    _, tag, tagged = text.rpartition("<answer>")
    if not tag:
        return _locate_box_or_label(text)
    inner, closing_tag, tail = tagged.partition("</answer>")
    answer, _ = _locate_box_or_label(tail) or _locate_box_or_label(inner) or (inner.strip(), 0)
    return answer if closing_tag else "", len(text) - len(tail)


def _locate_box_or_label(text: str) -> tuple[str, int] | None:
    boxes, labels = list(_BOX.finditer(text)), list(_LABEL.finditer(text))
    # "The answer is a whole number" describes an earlier answer.
    while (
        len(labels) + len(boxes) > 1 and labels and labels[-1]["phrase"] and _DESCRIPTION.match(text, labels[-1].end())
    ):
        labels.pop()
    if boxes:
        answer, end = _read_box(text, boxes[-1])
        if not labels or labels[-1].start() < end:
            return answer and _join_adjacent_boxes(text, boxes, answer), end
    line = _LINE.match(text, labels[-1].end()) if labels else None
    if not line:
        return None
    answer = _EXPLANATION.split(line[1], maxsplit=1)[0]
    return answer.strip(), line.start(1) + len(answer)


def _join_adjacent_boxes(text: str, boxes: list[re.Match[str]], last_answer: str) -> str:
    r"""Return `\boxed{2} or \boxed{5}` as the list `$2$, $5$`, so that a hedge is not graded as its last item."""
    answers = [last_answer]
    for following, box in pairwise(reversed(boxes)):
        answer, end = _read_box(text, box, following.start())
        if not answer or not _BOX_SEPARATOR.fullmatch(strip_markup(text[end : following.start()] + "|")[:-1]):
            break
        answers.append(answer)
    return ", ".join(dict.fromkeys(reversed(answers)))


def _read_box(text: str, box: re.Match[str], limit: int | None = None) -> tuple[str, int]:
    """Return the content of `box` as `$...$` and the index of its end. It is empty unless closed before `limit`."""
    if box["unbraced"]:
        return box["unbraced"], box.end()
    depth = 1
    for brace in _BRACE.finditer(text, box.end(), limit or len(text)):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return f"${text[box.end() : brace.start()]}$", brace.end()
    return "", box.end()


def _is_bare_answer(text: str) -> bool:
    return len(text) <= MAX_BARE_CHARACTERS and "\n" not in text and len(_WORD.findall(text)) <= MAX_BARE_WORDS
