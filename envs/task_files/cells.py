"""Access to the cells of a row, and their conversion to text."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from envs.messages import decode_messages
from envs.support.json_io import normalize_keys, parse_json

Row = dict[str, Any]
"""A row's values, keyed by column name. After `normalize_row`, the names are lowercase."""

_SPREADSHEET_ERROR = re.compile(r"#(N/[AD]|NV|DIV/0|[¡¿]?[A-Z]{3}[A-Z/0]*[!?]|#{2,})|Err:\d{3}")
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{3}")
_GOLD_KEYS = ("target", "value", "text", "answer")
"""The keys that hold the answer in an object, as in verl's search data, TriviaQA and SQuAD."""


def normalize_row(row: Row) -> Row:
    """Return `row` with lowercase, stripped column names. Raise `ValueError` if two become equal."""
    return row if _are_normalized(tuple(row)) else normalize_keys(row.items())


@lru_cache(maxsize=64)
def _are_normalized(names: tuple[str, ...]) -> bool:
    return all(name == name.strip().lower() for name in names)


def is_blank(value: object) -> bool:
    """Return whether the cell `value` is empty. pandas writes a missing number as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def get_cell(row: Row, name: str) -> Any:
    """Return the cell `name` of `row`, where dots select keys and list indices. Raise `KeyError` if it is missing."""
    if name in row:
        return row[name]
    column, *keys = name.split(".")
    value = row[column]
    for key in keys:
        if isinstance(value, dict) and key in value:
            value = value[key]
            continue
        value = parse_container(value)
        if value is None:
            break
        items = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
        value = {str(item_key).lower(): item for item_key, item in items}[key]
    return value


def parse_container(value: Any) -> Any:
    """Return the list or dict that `value` encodes as JSON or as a Python literal, as in a CSV; otherwise `value`."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (parse_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(container := parse(value), list | dict):
                    return container
    return value


def convert_to_text(name: str, value: object) -> str:
    if type(value) is str:
        return value
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name} must be a string or a number, got {value!r:.60}")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def contains_word(texts: Iterable[str]) -> bool:
    return any(map(_WORD.search, texts))


def convert_golds(name: str, value: Any, suffix: str | None, has_word_lists: Callable[[], bool]) -> list[str]:
    """Return the gold in the cell `value` of the column `name`, followed by its alternatives.

    `suffix` is that of `env.columns.gold`. `has_word_lists` returns whether the file's lists are mostly of words.
    """
    is_alternatives = suffix == "any" or (suffix != "list" and ("answers" in name or name.endswith(".target")))
    if isinstance(value, dict):
        cells = normalize_row(value) if "Aliases" in value else value  # TriviaQA's original files capitalize keys.
        filled = {key: item for key, item in cells.items() if not is_blank(item)}
        if key := next((key for key in _GOLD_KEYS if key in filled), None):
            return convert_golds(f"{name}.{key}", filled[key], suffix, has_word_lists) + parse_aliases(cells, "aliases")
        if not filled and value.keys() & _GOLD_KEYS:  # An unanswerable question of SQuAD 2.0.
            raise ValueError(f"{name} must contain an answer, got {value!r:.60}")
        return [json.dumps(value, ensure_ascii=False, default=str)]
    if not isinstance(value, list):
        return [convert_to_text("gold", value)]
    if all(isinstance(item, dict) and "role" in item for item in value):
        return [decode_messages(name, value)[-1].content]
    if is_alternatives and all(isinstance(item, dict) and item.keys() & _GOLD_KEYS for item in value):
        return [gold for item in value for gold in convert_golds(name, item, suffix, has_word_lists)]
    if any(isinstance(item, list | dict) for item in value):
        return [json.dumps(value, ensure_ascii=False, default=str)]
    items = [convert_to_text("gold", item) for item in value if not is_blank(item)]
    if not items:
        raise ValueError(f"{name} must contain an answer, got {value!r:.60}")
    if suffix == "list":
        return [", ".join(items)]
    if is_alternatives or len(items) == 1 or contains_word(items):
        return items
    return [", ".join(items), *(items if has_word_lists() else ())]


def parse_aliases(cells: Row, name: str) -> list[str]:
    """Return the alternative answers in the list `cells[name]`, if there is one."""
    aliases = parse_container(cells.get(name))
    return [convert_to_text(name, item) for item in aliases if not is_blank(item)] if isinstance(aliases, list) else []


def reject_spreadsheet_error(name: str, text: str) -> None:
    if _SPREADSHEET_ERROR.fullmatch(text.strip()):
        raise ValueError(f"{name} is the spreadsheet error {text.strip()!r}; correct the cell or remove the row")
