"""A parser from a normalized answer to SymPy objects. No text is passed to `eval` or `sympify`."""

import functools
import itertools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy  # type: ignore[import-untyped]
from lark import Lark, Token, Transformer, v_args

MAX_BIT_LENGTH = 10**6
"""The size of the largest power or factorial that is evaluated."""

_DEGREE = sympy.Symbol("°")
# \log may be natural or decimal, so it equals only another \log.
_LOG_OF_DEFAULT_BASE = sympy.Symbol("log base")


@dataclass(frozen=True)
class Collection:
    brackets: str
    """The two brackets of a tuple or an interval. Empty for a list, a set or a union, which are unordered."""
    items: tuple[Any, ...]


@dataclass(frozen=True)
class Relation:
    operators: str
    """One character for each pair of adjacent `sides`."""
    sides: tuple[Any, ...]


_REAL_LINE = Collection("()", (-sympy.oo, sympy.oo))
_CONSTANTS = {"π": sympy.pi, "e": sympy.E, "i": sympy.I, "∞": sympy.oo, "∅": Collection("", ())}
_CONSTANTS |= {r"\mathbbR": _REAL_LINE, "\N{DOUBLE-STRUCK CAPITAL R}": _REAL_LINE}
_FUNCTIONS = {"ln": sympy.log, "log": sympy.log, "exp": sympy.exp, "min": sympy.Min, "max": sympy.Max} | {
    prefix + name + suffix: getattr(sympy, prefix[:1] + name + suffix)
    for prefix, name, suffix in itertools.product(("", "arc"), ("sin", "cos", "tan", "cot", "sec", "csc"), ("", "h"))
}
_REWRITES = [
    (r"^\{ ?[a-z] ?(?:∈ ?\\mathbb\{R\} ?)?[|:](.*[<>≤≥].*)\}$", r"\1"),  # set-builder notation
    (r"\|([^|]+)\|", r"\\abs{\1}"),
    (r"(\\frac|\\binom) ?(\d) ?(\d)", r"\1{\2}{\3}"),
    (r"(\\frac|\\binom|log_(?!1)) ?(\d)", r"\1{\2}"),
    (r"(?<![\\a-z])sqrt", r"\\sqrt"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"(?<![\w.^/}])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<![\w.^/}])(\d+)/(\d+)(?= ?(?:[a-zπ(]|\\sqrt))(?!e-?\d| (?:or|and) )", r"{\\frac{\1}{\2}}"),  # 1/2x is x/2.
    (r"(?<![\w.^])(\d+) ?(\\frac ?\{\d+\} ?(?:\{\d+\}|\d))", r"{\1+\2}"),  # a mixed number
]


@functools.lru_cache(maxsize=1024)
def parse_formula(text: str) -> Any:
    """Return `text` as an expression, a matrix, a `Collection` or a `Relation`. Raise if it is none of them."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    if re.search(r"(?<![\w^])[\d.]+ [\d.]", text):
        raise ValueError(f"{text!r:.60} has two numbers with no operator between them")
    if re.search(r"(?:^|[-+(=,\d] ?)\{[a-z]\}", text):
        raise ValueError(f"{text!r:.60} has a fractional part, which is not supported")
    value: Any = _PARSER.parse(text)
    value = _substitute_symbols(value, {_DEGREE: sympy.S.One}) if "°" in text else value
    return _expand_plus_minus(value) if "±" in text else value


def _expand_plus_minus(value: Any) -> Collection:
    """Return the list of the values that `value` has for every choice of its ± signs."""
    items = []
    for item in value.items if isinstance(value, Collection) and not value.brackets else [value]:
        signs = _find_plus_minus_signs(item)
        for choice in itertools.product(map(sympy.Integer, (1, -1)), repeat=len(signs)):
            items.append(_substitute_symbols(item, dict(zip(signs, choice, strict=True))))
    return Collection("", tuple(items))


def _substitute_symbols(value: Any, replacements: dict[Any, Any]) -> Any:
    """Return the parsed `value` with each key of `replacements` replaced by its value."""
    if isinstance(value, Collection):
        return Collection(value.brackets, tuple(_substitute_symbols(item, replacements) for item in value.items))
    if isinstance(value, Relation):
        return Relation(value.operators, tuple(_substitute_symbols(side, replacements) for side in value.sides))
    return value.xreplace(replacements)


def _find_plus_minus_signs(value: Any) -> set[Any]:
    if isinstance(value, Collection | Relation):
        return set().union(*map(_find_plus_minus_signs, value.items if isinstance(value, Collection) else value.sides))
    return {symbol for symbol in value.free_symbols if isinstance(symbol, sympy.Dummy)}


def _check_bit_length(bit_length: Any) -> None:
    if bit_length > MAX_BIT_LENGTH:
        raise ValueError(f"a number has more than {MAX_BIT_LENGTH} bits")


@v_args(inline=True)
class _FormulaBuilder(Transformer[Token, Any]):
    """Has one method for each rule of latex.lark, with the rule's name."""

    absolute_value, binomial = staticmethod(sympy.Abs), staticmethod(sympy.binomial)
    floor, ceiling = staticmethod(sympy.floor), staticmethod(sympy.ceiling)

    def items(self, *items: Any) -> Any:
        return items[0] if len(items) == 1 else Collection("", items)

    def union(self, *items: Any) -> Collection:
        return Collection("", items)

    def relation(self, *parts: Any) -> Relation:
        return Relation("".join(parts[1::2]), parts[::2])

    def parenthesized(self, left: str, *parts: Any) -> Any:
        items = tuple(part for part in parts if not isinstance(part, Token))
        brackets = {r"\langle\rangle": "()"}.get(left + parts[-1], left + parts[-1])
        return items[0] if len(items) == 1 and brackets in ("()", "[]") else Collection(brackets, items)

    def number(self, digits: str) -> Any:
        _check_bit_length(4 * abs(int(digits.lower().partition("e")[2] or 0)))
        return sympy.Rational(*Fraction(digits).as_integer_ratio())

    def repeating_decimal(self, text: str) -> Any:
        whole, decimals, period = re.findall(r"(\d*)\.(\d*)\D+(\d+)", text)[0]
        return (int(whole + decimals or 0) + sympy.Rational(int(period), 10 ** len(period) - 1)) / 10 ** len(decimals)

    def symbol(self, text: str) -> Any:
        name = re.sub(r"[{} ]", "", text)
        return _CONSTANTS[name] if name in _CONSTANTS else sympy.Symbol(name)

    def apply_sign(self, sign: str, value: Any) -> Any:
        return value * sympy.Dummy() if sign == "±" else -value if sign == "-" else +value

    def apply_postfix(self, value: Any, operator: str) -> Any:
        if operator in "°%":
            return value * _DEGREE if operator == "°" else value / 100
        if value.is_Integer and value > 1:
            _check_bit_length(int(value) * math.log2(int(value)))
        return sympy.factorial(value) if operator == "!" else sympy.factorial2(value)

    def add(self, left: Any, sign: str, right: Any) -> Any:
        return left + self.apply_sign(sign, right)

    def multiply(self, left: Any, right: Any) -> Any:
        return left * right

    def divide(self, numerator: Any, denominator: Any) -> Any:
        return numerator / denominator

    def power(self, base: Any, exponent: Any) -> Any:
        if base.is_Rational and exponent.is_Rational:
            _check_bit_length(abs(exponent) * (max(abs(base.p), base.q).bit_length() - 1))
        return base**exponent

    def root(self, degree: Any, radicand: Any) -> Any:
        if degree is None:
            return sympy.sqrt(radicand)
        return (
            -sympy.root(-radicand, degree) if degree.is_odd and radicand.is_negative else sympy.root(radicand, degree)
        )

    def call(self, token: str, base: Any, exponent: Any, argument: Any, outer_exponent: Any = None) -> Any:
        name = token.lstrip("\\")
        if outer_exponent is not None and name in ("ln", "log"):
            raise ValueError(f"the exponent in {name}(x)^n is ambiguous")
        if exponent == -1:
            name, exponent = f"arc{name}", None
        arguments = argument.items if name in ("min", "max") else [argument.xreplace({_DEGREE: sympy.pi / 180})]
        result = _FUNCTIONS[name](*arguments)
        if name == "log":
            result /= _LOG_OF_DEFAULT_BASE if base is None else sympy.log(base)
        elif base is not None:
            raise ValueError(f"{name} takes no subscript")
        return functools.reduce(
            self.power, [power for power in (exponent, outer_exponent) if power is not None], result
        )

    def row(self, *cells: Any) -> list[Any]:
        return list(cells)

    def matrix(self, *rows: list[Any]) -> Any:
        return sympy.ImmutableMatrix(rows)


_PARSER = Lark.open("latex.lark", rel_to=__file__, parser="lalr", transformer=_FormulaBuilder())
