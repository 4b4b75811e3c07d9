"""Normalization of an answer or a gold: one spelling for each symbol, and its option letter and unit set apart."""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from envs.rewards.decimals import parse_number
from envs.rewards.markup import strip_markup
from envs.rewards.units import split_unit

MAX_FORMULA_LENGTH = 1000
FUNCTION_NAMES = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|ln|log|exp|min|max"

_GREEK_LETTERS = {
    "\\" + (name.lower() if letter.islower() else name.title()): letter
    for letter in map(chr, [*range(0x391, 0x3A2), *range(0x3A3, 0x3AA), *range(0x3B1, 0x3CA)])
    for name in [unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")]
}
_SPELLINGS = {
    "": r"\big \Big \bigl \bigr \Bigl \Bigr \bigg \Bigg \biggl \biggr \textstyle \boxed \boldsymbol",
    " ": r"~ \: \qquad \text \mathrm \textbf",
    "*": "\\times \\cdot \\ast \N{MULTIPLICATION SIGN} · \N{DOT OPERATOR}",
    "/": "\\div ÷ \N{FRACTION SLASH}",
    "-": "\N{EN DASH}",
    "^": "**",
    "<": r"\lt",
    ">": r"\gt",
    "≤": r"\le \leq \leqslant <=",
    "≥": r"\ge \geq \geqslant >=",
    "≠": r"\ne \neq",
    "≈": r"\approx",
    "±": r"\pm +/-",
    "∈": r"\in",
    "∞": r"\infty infinity",
    "∅": r"\emptyset \varnothing",
    "°": r"\degree \circ",
    "|": r"\lvert \rvert \vert \mid",
    "{": r"\lbrace",
    "}": r"\rbrace",
    "π": "pi",
    "φ": r"\varphi",
    "ε": r"\varepsilon",
    r"\cup ": "\N{UNION}",
    r"\sqrt ": "√",
    r"\frac": r"\cfrac",
    r"\binom": r"\dbinom \tbinom",
}
_SYMBOLS = _GREEK_LETTERS | {spelling: symbol for symbol, names in _SPELLINGS.items() for spelling in names.split()}
_TOKEN = re.compile(r"\\?[a-zA-Z]+|\\.|\*\*|[<>]=|\+/-|~|[^\x00-\x7f]")
# NFKC would do this too, but it turns 3² into 32.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("。"): "."}
_SCALES = {"thousand": "e3", "million": "e6", "billion": "e9", "trillion": "e12"}
_PLAIN_NUMBER = re.compile(r"[*$]{0,3}(-?[0-9]+(?:\.[0-9]+)?)[*$]{0,3}\.?")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:rm|normal)?|mathrm|mbox) ?\{([^{}]*)")
_OPTION = re.compile(r"(?:(?i:option|choice) )?(?:\(? ?([A-J]) ?\)?|\(([a-j])\)|\( ?([A-J]) ?\):? (.+))")
_SCIENTIFIC_NOTATION = re.compile(r"^(-?[\d.]+) ?[*x] ?10\^(?:\{([-+]?\d+)\}|([-+]?\d+))(?![\d.^!])")
_FRACTION = re.compile(r"([-+]?)\\frac ?(?:\{([^{}]+)\}|(\d)) ?(?:\{([^{}]+)\}|(\d))")


class NormalizedAnswer(NamedTuple):
    text: str
    """The whole answer, without markup."""
    value: str
    """`text` without `option` and `unit`."""
    ratio: tuple[Decimal, Decimal] | None = None
    """The numerator and the denominator, if `value` is a number or a fraction of two numbers."""
    unit: str = ""
    option: str = ""
    """The letter of a multiple-choice answer, as in `(C) 14`."""


def normalize_answer(answer: str) -> NormalizedAnswer:
    """Return the parts of `answer`, which may be LaTeX, Markdown or plain text."""
    if number := _PLAIN_NUMBER.fullmatch(answer):
        return NormalizedAnswer(number[1], number[1], (Decimal(number[1]), Decimal(1)))
    if len(answer) > MAX_FORMULA_LENGTH:
        text = strip_markup(answer)
        return NormalizedAnswer(text, text)
    text = value = _normalize_symbols(answer)
    option = ""
    if match := _OPTION.fullmatch(text):
        option, value = (match[1] or match[2] or match[3]).upper(), match[4] or ""
    text_mode_words = frozenset(re.findall(r"[^\W\d_]+", " ".join(_TEXT_COMMAND.findall(answer))))
    has_delimiters = "$" in answer or r"\(" in answer
    is_math_mode = answer.rstrip(".* ").endswith(("$", r"\)")) if has_delimiters else "\\" in answer
    value, unit = split_unit(value, text_mode_words, is_math_mode)
    return NormalizedAnswer(text, value, parse_ratio(value), unit, option)


def parse_ratio(text: str) -> tuple[Decimal, Decimal] | None:
    """Return the numerator and the denominator of `text`, or None unless it is a number or a fraction of numbers."""
    if match := _FRACTION.fullmatch(text):
        sign, parts = match[1], (match[2] or match[3], match[4] or match[5])
    else:
        before, slash, after = text.partition("/")
        sign, parts = "", (before, after if slash else "1")
    numerator, denominator = (parse_number(part.strip()) for part in parts)
    if numerator is None or not denominator:
        return None
    return numerator.copy_negate() if sign == "-" else numerator, denominator


def _normalize_symbols(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_FULL_WIDTH))
        text = re.sub("[²³¹⁰⁴-⁹⁻]+", lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
        text = re.sub("[¼-¾⅐-⅞]", lambda match: f" {unicodedata.normalize('NFKC', match[0])}", text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d{3})", "", text)
    text = re.sub(r"(?<=[\w)}])\*(?=[-\w(\\√])", "·", text)  # Otherwise it may be removed as emphasis.
    text = strip_markup(re.sub(r"\\operatorname ?\{(\w+)\}", r"\\\1 ", text))
    text = " ".join(_TOKEN.sub(lambda token: _SYMBOLS.get(token[0], token[0]), text).split()).strip('"_')
    if "^" in text:
        text = re.sub(r" ?\^ ?(?:°|\{ ?° ?\})", "°", text)
        text = _SCIENTIFIC_NOTATION.sub(r"\1e\2\3", text)
    text = re.sub(r"(?<=\d)(?:\^\{ ?(?:st|nd|rd|th) ?\}|(?:st|nd|rd|th)\b)", "", text)
    text = re.sub(r"^-?\d{1,3}(?: \d{3})++(?![\d/,])", lambda match: match[0].replace(" ", ""), text)
    return re.sub(r"(?<=\d) (thousand|[mb]illion|trillion)\b", lambda match: _SCALES[match[1]], text)
