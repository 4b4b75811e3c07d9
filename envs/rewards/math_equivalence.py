"""Equivalence of two formulas. Only `math_worker.py` imports this module, which has no time or memory bound."""

import random
import re
from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]

from envs.rewards.latex_parser import Collection, Relation, parse_formula

MIN_DIGIT_COUNT = 80
INTEGER_VARIABLES = ("k", "m", "n")
"""The variables that are positive integers in a piecewise formula, such as a floor or a power of -1."""

_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_PIECEWISE_FUNCTIONS = (sympy.floor, sympy.ceiling, sympy.Abs, sympy.Min, sympy.Max)
_REVERSED = str.maketrans("<≤>≥", ">≥<≤")


def are_formulas_equivalent(gold: str, answer: str) -> bool:
    """Return whether the normalized `answer` is equivalent to `gold`. Raise if either cannot be parsed."""
    ungrouped = [_THOUSANDS.sub(lambda match: match[0].replace(",", ""), text) for text in (gold, answer)]
    if not any(re.search(r"[,(\[]|^\{", text) for text in ungrouped):  # (3,500) is a pair.
        gold, answer = ungrouped
    return _match_values(parse_formula(gold), parse_formula(answer))


def _match_values(gold: Any, answer: Any) -> bool:
    gold, answer = _simplify_relation(gold), _simplify_relation(answer)
    if _is_unordered(gold) or _is_unordered(answer):
        return _match_unordered(gold, answer)
    if isinstance(gold, Relation) and isinstance(answer, Relation):
        return _match_relations(gold, answer)
    if isinstance(gold, Relation):
        return _is_assignment(gold) and _match_values(gold.sides[1], answer)
    if isinstance(answer, Relation):
        return _is_assignment(answer) and _match_values(gold, answer.sides[1])
    if isinstance(gold, sympy.MatrixBase) and isinstance(answer, sympy.MatrixBase):
        return gold.shape == answer.shape and _match_sequences(list(gold), list(answer))
    gold, answer = _convert_vector(gold), _convert_vector(answer)
    if isinstance(gold, Collection) and isinstance(answer, Collection):
        return gold.brackets == answer.brackets and _match_sequences(gold.items, answer.items)
    return _is_scalar(gold) and _is_scalar(answer) and _match_expressions(gold, answer)


def _match_sequences(gold: Sequence[Any], answer: Sequence[Any]) -> bool:
    return len(gold) == len(answer) and all(map(_match_values, gold, answer))


def _match_unordered(gold: Any, answer: Any) -> bool:
    gold, answer = (value.sides[1] if _is_assignment(value) else value for value in (gold, answer))
    if not _is_unordered(answer):
        return (pair := _convert_assignments(gold)) is not None and _match_values(pair, answer)
    if not _is_unordered(gold):
        if (pair := _convert_assignments(answer)) is not None:
            return _match_values(gold, pair)
        return bool(answer.items) and all(_match_values(gold, item) for item in answer.items)  # 1/2 or 0.5
    if (pair := _convert_assignments(gold)) is not None and not any(map(_is_assignment, answer.items)):
        return _match_sequences(pair.items, answer.items)
    remaining = list(answer.items)
    for item in gold.items:
        index = next((index for index, other in enumerate(remaining) if _match_values(item, other)), None)
        if index is None:
            return False
        del remaining[index]
    return not remaining


def _match_relations(gold: Relation, answer: Relation) -> bool:
    if gold.operators != answer.operators:
        return False
    if _match_sequences(gold.sides, answer.sides):
        return True
    if len(gold.sides) != 2 or not all(map(_is_scalar, gold.sides + answer.sides)):
        return False
    gold_difference, answer_difference = (left - right for left, right in (gold.sides, answer.sides))
    point = _sample_point(gold_difference.free_symbols | answer_difference.free_symbols, -1)
    factor = gold_difference.xreplace(point) / answer_difference.xreplace(point)
    is_valid_factor = factor.is_positive or (factor.is_negative and gold.operators in "=≠")
    return bool(point and is_valid_factor) and _match_expressions(gold_difference, factor * answer_difference)


def _simplify_relation(value: Any) -> Any:
    """Reduce a chain of equalities to its result, and the bounds of one variable to `x = interval`."""
    if not isinstance(value, Relation):
        return value
    operators, sides = value.operators, value.sides
    if operators.endswith("≈") and _is_scalar(sides[-2]) and not sides[-2].is_Symbol and sides[-1].is_Rational:
        exact = sides[0] if len(sides) == 2 else _simplify_relation(Relation(operators[:-1], sides[:-1]))
        return exact if sides[-2].is_number and abs(sides[-2] - sides[-1]) <= abs(sides[-1]) / 20 else value
    if set(operators) <= set("=∈≈"):
        if _is_name(sides[0]) and all(_match_values(side, sides[-1]) for side in sides[1:-1]):
            return Relation("=", (sides[0], sides[-1]))
        is_identity = all(_is_scalar(side) and _match_expressions(side, sides[-1]) for side in sides[:-1])
        return sides[-1] if is_identity else value
    if set(operators) <= set(">≥"):
        operators, sides = operators[::-1].translate(_REVERSED), sides[::-1]
    indices = [index for index, side in enumerate(sides) if side.free_symbols]
    if set(operators) <= set("<≤") and len(indices) == 1 and sides[indices[0]].is_Symbol:
        if indices[0] == len(operators):
            operators, sides = operators + "<", (*sides, sympy.oo)
        elif indices[0] == 0:
            operators, sides = "<" + operators, (-sympy.oo, *sides)
        if len(sides) == 3 and sides[1].is_Symbol:
            brackets = "(["[operators[0] == "≤"] + ")]"[operators[1] == "≤"]
            return Relation("=", (sides[1], Collection(brackets, sides[::2])))
    return Relation(operators, sides)


def _convert_assignments(value: Collection) -> Collection | None:
    """Return `x = 1, y = 2` as the tuple `(1, 2)`, or None unless `value` assigns distinct variables."""
    assignments = filter(_is_assignment, value.items)
    values = {str(item.sides[0]).partition("_")[0]: item.sides[1] for item in assignments}  # x_1 and x_2 are roots.
    return Collection("()", tuple(map(values.get, sorted(values)))) if 1 < len(values) == len(value.items) else None


def _convert_vector(value: Any) -> Any:
    return Collection("()", tuple(value)) if isinstance(value, sympy.MatrixBase) and 1 in value.shape else value


def _is_unordered(value: Any) -> bool:
    return isinstance(value, Collection) and not value.brackets


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix


def _is_name(value: Any) -> bool:
    if isinstance(value, Collection):
        return all(map(_is_name, value.items))
    return isinstance(value, sympy.Symbol) or value in (sympy.E, sympy.I)  # an eccentricity or a current


def _is_assignment(value: Any) -> bool:
    if not (isinstance(value, Relation) and value.operators == "=" and _is_name(value.sides[0])):
        return False
    return value.sides[0] not in getattr(value.sides[1], "free_symbols", ())


def _match_expressions(gold: Any, answer: Any) -> bool:
    """Compare exactly if SymPy's canonical forms allow it, and otherwise at sample points."""
    if gold == answer:
        return not gold.has(sympy.nan, sympy.zoo)
    difference = gold - answer
    symbols = difference.free_symbols
    if not symbols:
        return _is_zero(difference)
    bases = [power.base for power in difference.atoms(sympy.Pow) if not power.exp.is_Integer]
    is_piecewise = difference.has(*_PIECEWISE_FUNCTIONS) or any(base.is_negative for base in bases)
    radicands = [base for base in bases if base.free_symbols] + [log.args[0] for log in difference.atoms(sympy.log)]
    for index in range(60 if is_piecewise else 2 if difference.is_rational_function() else 8):
        point = _sample_point(symbols, index, INTEGER_VARIABLES if is_piecewise else ())
        # Negative values distinguish sqrt(x^2) from x, but sqrt(xy) equals sqrt(x) sqrt(y) on its domain.
        if index % 2 and not is_piecewise and any(radicand.xreplace(point).is_negative for radicand in radicands):
            continue
        if not _is_zero(difference.xreplace(point)):
            return False
    return True


def _sample_point(symbols: set[Any], index: int, integer_names: Sequence[str] = ()) -> dict[Any, Any]:
    """Return a deterministic value for each of `symbols`. Some are negative if `index` is odd."""
    generator, point = random.Random(index), {}
    for position, symbol in enumerate(sorted(symbols, key=lambda symbol: symbol.name)):
        if symbol.name in integer_names:
            point[symbol] = sympy.Integer(generator.randrange(3, 100) if position else 3 + index)
        else:
            sign = -1 if index % 2 and (index < 2 or generator.random() < 0.5) else 1
            point[symbol] = sympy.Rational(sign * generator.randrange(100, 1000 * 10 ** (index % 3)), 1009)
    return point


def _is_zero(number: Any) -> bool:
    """Return whether the terms of `number` cancel, at a precision well beyond that of its literals."""
    if not number.is_Add:
        return number == 0
    bit_length = max((max(abs(atom.p), atom.q).bit_length() for atom in number.atoms(sympy.Rational)), default=0)
    digit_count = MIN_DIGIT_COUNT + 2 * bit_length
    terms = [term.evalf(digit_count) for term in number.args]
    magnitudes = [abs(term) for term in terms]
    if not all(magnitude.is_Float for magnitude in magnitudes):
        return False
    rounding_error = max(magnitudes) / 10**digit_count
    return bool(abs(sympy.Add(*terms)) + rounding_error < min(magnitudes) / 10 ** (digit_count // 2))
