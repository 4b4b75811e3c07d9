"""The built-in graders. A grader maps an answer to a score in [0, 1], and must give its gold a score of 1.

To add a type, write a factory `_make_<type>_grader(gold, parameter=default, ...)` and add it to `_GRADER_FACTORIES`.
A task selects it with `"grader": {"type": "<type>", "parameter": ...}`; the valid parameters come from the signature.
The factory parses `gold` once, raises `ValueError` if it or a parameter is invalid, and returns the `Grader`, which
must accept any string without raising. List the type in docs/grading.md.
"""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation, localcontext
from typing import Any

from envs.rewards.decimals import EXACT_CONTEXT, parse_first_number, parse_number
from envs.rewards.exact_grader import ExactGrader
from envs.support.json_io import build_unique_dict

Grader = Callable[[str], float]

DEFAULT_GRADER = {"type": "exact"}
DEFAULT_REL_TOL = 0.005
TOLERANCE_BANDS = ((1, 1.0), (10, 0.5), (100, 0.2))
"""Multiples of the tolerance, and the score within each."""

_SET_ITEM = re.compile(r"""[^\s,;{}\[\]()"']+""")


def make_grader(spec: Mapping[str, Any] | None, gold: str) -> Grader:
    """Return the grader that `spec` describes. Raise `ValueError` for an invalid type, parameter or `gold`."""
    parameters = dict(DEFAULT_GRADER if spec is None else spec)
    grader_type = parameters.pop("type", None)
    if not isinstance(grader_type, str) or grader_type not in _GRADER_FACTORIES:
        raise ValueError(f"unknown grader type {grader_type!r:.60}; the types are {', '.join(_GRADER_FACTORIES)}")
    if unknown := parameters.keys() - _GRADER_PARAMETERS[grader_type]:
        valid_names = ", ".join(_GRADER_PARAMETERS[grader_type]) or "none"
        raise ValueError(f"the {grader_type} grader has no parameter {min(unknown)!r:.60}; it takes {valid_names}")
    return _GRADER_FACTORIES[grader_type](gold, **parameters)


def _make_int_grader(gold: str) -> Grader:
    target = _parse_gold_number(gold)
    if target != target.to_integral_value():
        raise ValueError(f"gold {gold!r:.60} is not an integer; use the num grader")
    return lambda answer: float(parse_first_number(answer) == target)


def _make_num_grader(gold: str, rel_tol: object = DEFAULT_REL_TOL) -> Grader:
    target, tolerance = _parse_gold_number(gold), _parse_tolerance(rel_tol)
    # All arithmetic is on the gold. The answer is only compared, which is exact and fast at any size.
    with localcontext(EXACT_CONTEXT):
        bands = [
            (sorted(target * (1 + sign * multiple * tolerance) for sign in (-1, 1)), score)
            for multiple, score in TOLERANCE_BANDS
        ]

    def grade_answer(answer: str) -> float:
        value = parse_first_number(answer)
        return 0.0 if value is None else next((score for (low, high), score in bands if low <= value <= high), 0.0)

    return grade_answer


def _make_choice_grader(gold: str, options: object = None) -> Grader:
    target = _normalize_option(gold)
    if not target:
        raise ValueError(f"gold {gold!r:.60} names no option")
    if options is not None:
        if not isinstance(options, list) or not all(isinstance(option, str) for option in options):
            raise ValueError(f"options must be a list of strings, got {options!r:.200}")
        if [_normalize_option(option) for option in options].count(target) != 1:
            raise ValueError(f"gold {gold!r:.60} must match exactly one of the options {options!r:.200}")
    return lambda answer: float(_normalize_option(answer) == target)


def _make_set_grader(gold: str) -> Grader:
    target = _parse_set_items(gold)
    if not target:
        raise ValueError(f"gold {gold!r:.60} has no items; write the empty set as none")

    def grade_answer(answer: str) -> float:
        items = _parse_set_items(answer)
        return 2 * len(items & target) / (len(items) + len(target))

    return grade_answer


def _make_json_fields_grader(gold: str) -> Grader:
    target = _parse_json_fields(gold)
    if not target:
        raise ValueError(f"gold {gold!r:.60} is not a JSON object with at least one field")

    def grade_answer(answer: str) -> float:
        fields = _parse_json_fields(answer)
        return sum(key in fields and fields[key] == value for key, value in target.items()) / len(target)

    return grade_answer


def _make_string_grader(gold: str) -> Grader:
    target = _normalize_text(gold)
    if not target:
        raise ValueError("gold is empty")
    return lambda answer: float(_normalize_text(answer) == target)


_GRADER_FACTORIES: dict[str, Callable[..., Grader]] = {
    "int": _make_int_grader,
    "num": _make_num_grader,
    "choice": _make_choice_grader,
    "set": _make_set_grader,
    "json_fields": _make_json_fields_grader,
    "string": _make_string_grader,
    "exact": ExactGrader,
}
_GRADER_PARAMETERS = {
    grader_type: list(inspect.signature(factory).parameters)[1:] for grader_type, factory in _GRADER_FACTORIES.items()
}


def _parse_gold_number(gold: str) -> Decimal:
    """Parse all of `gold` as a number. Parsing only a prefix of "12,5" or "1 200" would give an incorrect value."""
    value = parse_number(gold.strip().removesuffix("%"))
    if value is None:
        raise ValueError(f"gold {gold!r:.60} is not one plain number, such as 1250 or -12.5")
    return value


def _parse_tolerance(rel_tol: object) -> Decimal:
    """Return `rel_tol` as the decimal that was written: 0.01, not the nearest float."""
    with suppress(ValueError):
        if 0 <= (value := float(str(rel_tol))) < math.inf:
            return Decimal(repr(value))
    raise ValueError(f"rel_tol must be a finite number of at least 0, got {rel_tol!r:.60}")


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def _normalize_option(text: str) -> str:
    return _normalize_text(text).strip(" .!\"'")


def _parse_set_items(text: str) -> set[str]:
    return {item.rstrip(".") for item in _SET_ITEM.findall(text.casefold())} - {""}


def _parse_json_fields(text: str) -> dict[str, Any]:
    """Return the fields of the JSON object `text`, or an empty dict for any other text."""

    def wrap_number(digits: str) -> tuple[Decimal]:
        # In a tuple, 21 still equals 21.0, and 1 no longer equals true.
        return (Decimal(digits),)

    try:
        value = json.loads(text, object_pairs_hook=build_unique_dict, parse_int=wrap_number, parse_float=wrap_number)
    except (ValueError, RecursionError, InvalidOperation):
        return {}
    return value if isinstance(value, dict) else {}
