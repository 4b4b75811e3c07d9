"""The meaning of golds that are ambiguous in one row, as declared in `env.columns.gold` or inferred from all rows."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from envs.rewards.answer_extraction import find_marked_answer
from envs.rewards.decimals import parse_number
from envs.rewards.markup import strip_markup
from envs.task_files.cells import contains_word
from envs.task_files.choices import NOTATIONS, Options, find_gold_indices, is_numeric

GOLD_SUFFIXES = (*NOTATIONS, "any", "list")
"""The values that may follow a colon in `env.columns.gold`."""
_LIST_SAMPLE_SIZE = 1000

_DIGITS_WITH_COMMA = re.compile(r"\d,\d")
_DECIMAL_COMMA = re.compile(r"(?:\w ?= ?)?([-+]?\d+,\d+)(?: ?(?:°|[^\W\d])[^,]*)?")
_DECIMAL_POINT = re.compile(r"(?<![\d.])(?![1-9]\d{0,2}\.\d{3}(?!\d))\d*\.\d+(?!\.?\d)")  # Not 1.250, nor a date.
_LATEX_COMMAND = re.compile(r"\\[a-z]{2}")
_LIST_REQUEST = re.compile(
    r"""  \b (?: roots | zeros | solutions | (?:find|list|enter|determine) [ ] all | by [ ] (?:a[ ])? commas? ) \b
        | \b comma-separated \b
        | (?<![a-z]) [xyz] (?: \^\{?[2-9] | [²³] | [^()]{0,20} \) [ ]? \( ) [^=]{0,40} =  # a polynomial equation""",
    re.VERBOSE | re.IGNORECASE,
)


class GoldSample(NamedTuple):
    cell: Any
    text: str
    options: Options


class GoldConventions:
    """The conventions of one source. Each property calls `read_samples` once, when a gold first needs it."""

    def __init__(self, suffix: str | None, read_samples: Callable[[], Iterable[GoldSample]]) -> None:
        self.suffix, self._read_samples = suffix, read_samples

    @cached_property
    def notations(self) -> list[str]:
        """The notations under which every numeric multiple-choice gold denotes an option."""
        if self.suffix in NOTATIONS:
            return [self.suffix]
        candidates = list(NOTATIONS)
        for _, gold, options in self._read_samples():
            if options and is_numeric(gold) and (indices := find_gold_indices(options, gold)):
                # A row that contradicts the remaining notation is reported when its task is built.
                candidates = [notation for notation in candidates if notation in indices] or candidates[:1]
                if len(candidates) == 1:
                    break
        return candidates

    @cached_property
    def has_word_lists(self) -> bool:
        """Whether most lists contain words, as in Natural Questions, so that lists of years are alternatives too."""
        lists = islice((cell for cell, _, _ in self._read_samples() if isinstance(cell, list)), _LIST_SAMPLE_SIZE)
        return sum(1 if contains_word(map(str, cell)) else -1 for cell in lists) > 0

    @cached_property
    def _is_math_dataset(self) -> bool:
        """Whether the golds include both LaTeX and a decimal point."""
        unmatched = [_LATEX_COMMAND, _DECIMAL_POINT]
        for _, gold, _ in self._read_samples():
            answer = find_marked_answer(gold) or gold
            if not (unmatched := [pattern for pattern in unmatched if not pattern.search(answer)]):
                return True
        return False

    def reject_decimal_comma(self, gold: str, prompt: str) -> None:
        """Raise `ValueError` if `gold` is like 12,5, unless `prompt` or the other golds show that it is a list."""
        match = _DECIMAL_COMMA.fullmatch(strip_markup(gold)) if "," in gold and self.suffix != "list" else None
        if not match or parse_number(match[1]) is not None:
            return
        requests_list = _LIST_REQUEST.search(prompt) and not _DIGITS_WITH_COMMA.search(prompt)
        if not (requests_list or self._is_math_dataset):
            raise ValueError(
                f"gold {gold!r:.60} is ambiguous: it may have a decimal comma or be a list. Write "
                f"{match[1].replace(',', '.'):.30} or {match[1].replace(',', ', '):.30}, or declare all such golds "
                "to be lists with --env.columns.gold NAME:list"
            )
