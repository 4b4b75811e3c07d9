"""Multiple choice: the options of a row, their rendering in the prompt, and the letter of the gold."""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, count, takewhile
from string import ascii_uppercase
from typing import Any

from envs.rewards.answer_extraction import find_marked_answer
from envs.task_files.cells import Row, convert_to_text, is_blank, parse_container

type Options = dict[str, str]
"""The text of each option, keyed by its uppercase label in the file."""

NOTATIONS = {"0-based": "a 0-based index", "1-based": "a 1-based index", "text": "an option's text"}
"""What a numeric gold may denote, keyed by the suffix of `env.columns.gold` that declares it."""
INSTRUCTION = "Answer with the letter of the correct option."

_OPTION_COLUMN = re.compile(r"((?:option|choice|answer|ans|opt|op|ending|sol)[ _-]?(?=.)|(?=[a-z]))([a-z]|\d\d?)")
_DISTRACTOR_COLUMN = re.compile(r"(distractor|(incorrect|wrong)[ _]answer)[ _]?(\d|s)")
_LABEL_PREFIX = re.compile(r"\(?([A-Za-z]) ?[.):]\s*(?=\S)")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_MAX_OPERAND_COUNT = 3


def parse_options(cell: Any) -> Options:
    """Return the options in `cell`, a list or an object. Return an empty dict for text that encodes neither."""
    value = parse_container(cell)
    if not isinstance(value, list | dict) or (isinstance(cell, str) and len(value) < 2):
        return {}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        pairs = list(zip(value.get("label") or ascii_uppercase, value["text"], strict=False))
    elif isinstance(value, dict):
        pairs = list(value.items())
    else:
        pairs = [
            (item.get("label", letter), item.get("text", item)) if isinstance(item, dict) else (letter, item)
            for letter, item in zip(chain(ascii_uppercase, count()), value, strict=False)
        ]
    return build_options(pairs)


def build_options(pairs: Iterable[tuple[object, object]]) -> Options:
    """Return the (label, text) `pairs` without trailing blank options, and without prefixes such as "A)"."""
    options = {
        str(label).upper(): "" if is_blank(text) else convert_to_text("an option", text).strip()
        for label, text in pairs
    }
    while options and not next(reversed(options.values())):
        options.popitem()
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"a task may have at most {len(ascii_uppercase)} options, got {len(options)}")
    prefixes = [prefix for text in options.values() if (prefix := _LABEL_PREFIX.match(text))]
    if "".join(prefix[1] for prefix in prefixes).upper() == ascii_uppercase[: len(options)]:
        return {label: prefix.string[prefix.end() :] for label, prefix in zip(options, prefixes, strict=True)}
    return options


def find_column_options(row: Row, gold: str | None) -> tuple[Options, Sequence[str]]:
    """Return the options that `row` has in one column each, and the names of those columns."""
    columns, distractor_names = _find_option_columns(tuple(row))
    if distractor_names and gold is not None:
        cells = [cell if isinstance(cell := row[name], list) else [cell] for name in distractor_names]
        texts = [gold, *(convert_to_text("an option", item) for cell in cells for item in cell if not is_blank(item))]
        # The order is a function of the texts, so that it is reproducible and does not reveal the gold.
        texts.sort()
        random.Random(repr(texts)).shuffle(texts)
        return parse_options(texts), distractor_names
    options = build_options((label, row[name]) for label, name in columns.items()) if columns else {}
    # The numeric columns a, b and c of an arithmetic task are operands.
    is_operands = "a" in columns.values() and len(columns) <= _MAX_OPERAND_COUNT and (gold or "").upper() not in options
    if len(options) < 2 or (is_operands and all(map(_NUMBER.fullmatch, options.values()))):
        return {}, ()
    return options, list(columns.values())


def has_option_columns(names: tuple[str, ...]) -> bool:
    return any(_find_option_columns(names))


@lru_cache(maxsize=64)
def _find_option_columns(names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Return the longest series in `names` such as option_a, option_b, keyed by label, and the distractor columns."""
    series: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_OPTION_COLUMN.fullmatch, names)):
        series.setdefault(match[1], {})[match[2].upper()] = match[0]
    longest: dict[str, str] = {}
    for columns in series.values():
        sequence = ascii_uppercase if "A" in columns else map(str, count(0 if "0" in columns else 1))
        labels = list(takewhile(columns.__contains__, sequence))
        if len(labels) > max(len(longest), 1):
            longest = {label: columns[label] for label in labels}
    return longest, list(filter(_DISTRACTOR_COLUMN.fullmatch, names))


def append_options(prompt: str, options: Options, requests_letter: bool) -> str:
    """Return `prompt` followed by the lettered `options`, unless it already lists them under the same letters."""
    lettered = [(letter, text) for letter, text in zip(ascii_uppercase, options.values(), strict=False) if text]
    if all(
        any(f"{letter}{separator}{text}" in prompt for separator in (". ", ") ", ": ", ".", ")"))
        for letter, text in lettered
    ):
        return prompt
    lines = "\n".join(f"{letter}. {text}" for letter, text in lettered)
    return "\n\n".join([prompt.rstrip(), lines, *[INSTRUCTION] * requests_letter])


def score_option_spellings(prompt: str, letter: str) -> dict[str, float]:
    """Return the scores of answers such as "B) 11" and "11", if `append_options` added the options to `prompt`.

    The correct `letter` with another option's text scores 0.
    """
    options = dict(re.findall(r"^([A-Z])\. (.+)", prompt, re.MULTILINE)) if prompt.endswith(INSTRUCTION) else {}
    forms = "{}. {}", "{}) {}", "({}) {}", "{}: {}", "{} ({})"
    correct_text = options.get(letter, "")
    scores = {form.format(letter, text): float(text == correct_text) for text in options.values() for form in forms}
    # A text such as "a" could be a letter, and a prefix of another option could be that option without its explanation.
    prefix_count = sum(text.casefold().startswith(correct_text.casefold()) for text in options.values())
    return scores | ({correct_text: 1.0} if prefix_count == 1 and correct_text.upper() not in options else {})


def is_numeric(gold: str) -> bool:
    return bool(_NUMBER.fullmatch(gold))


def find_gold_indices(options: Options, gold: str) -> dict[str, int]:
    """Return the index in `options` of the numeric `gold` under each of the `NOTATIONS` that is valid."""
    texts, number = list(options.values()), float(gold)
    matches = [("text", index) for index, text in enumerate(texts) if is_numeric(text) and float(text) == number]
    candidates = [("0-based", number), ("1-based", number - 1), *matches[:1]]
    return {notation: int(index) for notation, index in candidates if index in range(len(texts)) and texts[int(index)]}


def find_gold_letter(options: Options, gold: str, get_notations: Callable[[], Sequence[str]]) -> str:
    """Return the letter of the option that `gold` denotes by label or text, or if numeric by `get_notations()`."""
    expected = "the letter, index or text of one option"
    if is_numeric(gold):
        notations = get_notations()
        # The file's own numbering of the options, as in option1 and option2, takes precedence.
        if (label_notation := f"{next(iter(options))}-based") in notations:
            notations = [label_notation]
        indices = {name: index for name, index in find_gold_indices(options, gold).items() if name in notations}
        if len(set(indices.values())) > 1:
            meanings = " or ".join(f"{NOTATIONS[name]} ({ascii_uppercase[index]})" for name, index in indices.items())
            raise ValueError(
                f"gold {gold!r:.60} is ambiguous: it may be {meanings}, and no other row decides. Write the golds as "
                f"letters, or pass --env.columns.gold {' or '.join(f'NAME:{name}' for name in indices)}"
            )
        matches, expected = list(indices.values()), NOTATIONS[notations[0]] if len(notations) == 1 else expected
    else:
        prefix = _LABEL_PREFIX.match(gold)
        label = re.sub(r"^(OPTION|CHOICE)[ _]?", "", gold.upper()).strip("(). ")
        keys = [
            (label, list(options)),
            (gold, list(options.values())),
            (gold.casefold(), [text.casefold() for text in options.values()]),
            (prefix and prefix[1].upper(), list(options)),
            (label, list(ascii_uppercase[: len(options)])),
        ]
        matches = [values.index(key) for key, values in keys if key and key in values]
        if not matches and (answer := find_marked_answer(gold)) and answer != gold:  # A worked solution.
            return find_gold_letter(options, answer, lambda: ["text"])
    if not matches:
        raise ValueError(
            f"gold must be {expected}, got {gold!r:.60} for the options {list(options.values())!r:.200}. "
            'If these are not options, set env.columns.choices to ""'
        )
    return ascii_uppercase[matches[0]]
