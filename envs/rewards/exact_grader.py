"""The default grader. It compares numbers, option letters and text itself, and sends formulas to `math_pool.py`."""

import re
from concurrent.futures import Future
from decimal import Decimal

from envs.rewards.decimals import EXACT_CONTEXT
from envs.rewards.math_pool import submit_comparison
from envs.rewards.normalization import (
    FUNCTION_NAMES,
    MAX_FORMULA_LENGTH,
    NormalizedAnswer,
    normalize_answer,
    parse_ratio,
)
from envs.rewards.units import LETTER, VALUE_MODIFIER

MAX_PROSE_GOLD_LENGTH = 200

_LOCALIZED_NUMBER = re.compile(
    r"""[-+]? (?: [€£] \d+,\d\d? | \d+,\d\d? [ ]? [%€] | \d{1,3} (?:['\u2019]\d{3})+ (?:[.,]\d+)? )
        | [-+€£]{0,2} [1-9]\d{0,2} (?:[ .]\d{3})+ ,\d\d? [ ]? [%€]? | [1-9]\d{0,2} (?:\.\d{3}){2}
        | \( [\d.]{4,} \) | [\d.,]+ -  # negative numbers in accounting notation""",
    re.VERBOSE,
)
_NON_WORD = re.compile(rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|_\{{[^{{}}]*\}}|\b(?:{FUNCTION_NAMES}|and|or)\b")
_OPERATOR = re.compile(r"[\\^_+*/=<>≤≥±π]| - ")
# Names, dates, ranges and codes, which would parse as products or differences.
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z\d]+|\d+(?:-\d+)+|\d+(?:/\d+){2,}")
_PREFIX = re.compile(
    rf"""(?: (?:{LETTER}|[ ,'\u2019])* {LETTER}{{2}} (?: [ ]?[:=][ ]? | [ ] | (?<![a-zA-Z]) )  # She has 3
           | [^\W\d] [ ]? [=≈] [ ]? | [=≈] [ ]?
           | [a-cmnp-r] (?:[ ]?\+[ ]?[a-cmnp-r])+ [ ]?=[ ]?                                 # m + n = 47
           | [\d.,()]+ (?: [ ]?[-+*/x][ ]? [\d.,()]+ )+ [ ]?=[ ]?                           # 9 * 2 = 18
        ) (?=[-\d.€£]|\\frac)""",
    re.VERBOSE,
)
_NUMERAL_WITH_BASE = re.compile(r"(\d[\dA-F.]*)_\{?\d+\}?")
_LABELLED_OPTION = re.compile(r"(?:(?i:option|choice) )?([A-J])(?:[.):]| -(?= [A-Za-z]{3})) (.+)")
_OTHER_OPTION = re.compile(
    r"^(?:(?i:and|or)\b|[-+*/=] )|(?:^|\b(?:and|or) |[,/] ?)\(?[A-J]\b(?! [a-z])|\b[A-J]\)"
    r"|\w [A-J]\. \w|\b(?:wrong|incorrect)$"
)


class ExactGrader:
    """Scores 1 if an answer is equivalent to `gold`, else 0."""

    def __init__(self, gold: str) -> None:
        self._raw_gold, self._gold = gold, normalize_answer(gold)
        is_long = "\n" in gold.strip() or len(gold) > MAX_PROSE_GOLD_LENGTH
        if is_long and r"\begin{" not in gold and _contains_word(self._gold.value, 4):
            raise ValueError(
                f"gold {gold!r:.60} is not one line of at most {MAX_PROSE_GOLD_LENGTH} characters, and marks no final "
                'answer; end it with an Answer: line, name its grader, or set env.columns.gold to "" for unscored tasks'
            )
        if not self._gold.text:
            raise ValueError(f"gold {gold!r:.60} is empty without its markup; use the string grader")
        if not self._gold.ratio and _LOCALIZED_NUMBER.fullmatch(self._gold.text):
            raise ValueError(f"gold {gold!r:.60} is ambiguous; write a number as -1250.5, and a list as 12, 5")

    def __call__(self, answer: str) -> float:
        result = self.submit_answer(answer)
        return float(result.result() if isinstance(result, Future) else result)

    def submit_answer(self, answer: str, use_algebra: bool = True) -> bool | Future[bool]:
        """Return whether `answer` is correct, as a future if that takes algebra. Without `use_algebra`, it is not."""
        if answer == self._raw_gold:
            return True
        gold = self._gold
        # Outside a formula, a final ! is punctuation.
        parsed = normalize_answer(answer if "!" in gold.text else answer.removesuffix("!"))
        if gold.option and not gold.value:
            return _matches_option(gold, parsed)
        if gold.option and parsed.option and (gold.option != parsed.option or not parsed.value):
            return gold.option == parsed.option
        if gold.unit and parsed.unit and gold.unit != parsed.unit:
            return _matches_text(gold.text, parsed.text)
        if gold.ratio and (ratio := parsed.ratio or _parse_prefixed_ratio(parsed.value)):
            return _matches_ratio(gold.ratio, ratio, (gold.unit, parsed.unit))
        if _matches_text(gold.text, parsed.text) or _matches_text(gold.value, parsed.value):
            return True
        if (numeral := _NUMERAL_WITH_BASE.fullmatch(gold.value)) and numeral[1] == parsed.value:
            return True
        if not use_algebra or _is_prose(gold.value) or not (_is_formula(gold.value) and _is_formula(parsed.value)):
            return False
        return submit_comparison(gold.value, parsed.value)


def _matches_option(gold: NormalizedAnswer, answer: NormalizedAnswer) -> bool:
    if labelled := _LABELLED_OPTION.fullmatch(answer.text):
        option, description = labelled.groups()
    else:
        option, description = answer.option or answer.text.upper(), answer.text.partition(")")[2].strip()
    return option == gold.option and not _OTHER_OPTION.search(description)


def _matches_ratio(gold: tuple[Decimal, Decimal], answer: tuple[Decimal, Decimal], units: tuple[str, str]) -> bool:
    left, right = EXACT_CONTEXT.multiply(gold[0], answer[1]), EXACT_CONTEXT.multiply(answer[0], gold[1])
    percent_exponent = {("%", ""): 2, ("", "%"): -2}.get(units, 0)
    return left.is_finite() and left in (right, EXACT_CONTEXT.scaleb(right, percent_exponent))


def _parse_prefixed_ratio(text: str) -> tuple[Decimal, Decimal] | None:
    prefix = _PREFIX.match(text) if len(text) <= MAX_FORMULA_LENGTH else None
    return parse_ratio(text[prefix.end() :]) if prefix and not VALUE_MODIFIER.search(prefix[0]) else None


def _matches_text(gold: str, answer: str) -> bool:
    """Compare without optional spaces and braces. Case is significant only in a formula."""
    if _is_prose(gold):
        gold, answer = gold.casefold(), answer.casefold()
    return _compact_text(gold) == _compact_text(answer)


def _compact_text(text: str) -> str:
    text = re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?=[a-zA-Zπ])", "", text)
    return re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text)


def _contains_word(text: str, min_length: int) -> bool:
    return bool(re.search(rf"(?<!\w)[^\W\d_]{{{min_length}}}", _NON_WORD.sub(" ", text)))


def _is_prose(text: str) -> bool:
    is_word = len(text) > 1 and text.isalpha() and text.isascii()
    return is_word or (not _OPERATOR.search(text) and _contains_word(text, 3))


def _is_formula(text: str) -> bool:
    if not 0 < len(text) <= MAX_FORMULA_LENGTH or _IDENTIFIER.fullmatch(text):
        return False
    return bool(_OPERATOR.search(text)) or not _contains_word(text, 4)
