"""Separation of a value from its unit, which may be any phrase that does not change the value: `18 eggs a day`."""

import functools
import re

# Letters of any script, but not the Greek ones and the numerals, which denote values.
LETTER = r"(?:(?![\u0370-\u03ff\u2070-\u218f万亿千百倍或])[^\W\d_]|Ω|μ(?=[ ]*[a-zA-Z]))"
VALUE_MODIFIER = re.compile(
    r"\b(?:not|n?or|than|least|most|(?<!left )over|under|above|below|minus|negative|plus|twice|factorial|root|log|ln"
    r"|(?<![a-z] )(?:squared|cubed)|sqrt|exp|(?:arc)?(?:sin|cos|tan)|half|halve|third|quarter(?!s)|fourth|fifth|tenth"
    r"|dozen|hundred(?:th)?|thousand(?:th)?|[mb]illion|trillion|wrong|incorrect)s?\b|n['\u2019]t\b|[不负]",
    re.IGNORECASE,
)

_UNIT_START = re.compile(r"(?<=[\d})\]π])(?=[ ({/]*+(?:[°%€£]|[^\W\d_]))")
_UNIT = re.compile(
    rf"(?:{LETTER}|(?<=[^\W\d]|[ }}])\^\{{?-?\d\}}?|[ ,.'\u2019%°€£(){{}}/]|(?<=\D\D)\*|(?<=[^\W\d])-)++"
)
_WORD = re.compile(rf"{LETTER}++(?:['\u2019-]{LETTER}{{2,}}+|['\u2019]s|\.m\b)*+")
_NATURAL_WORD = re.compile(r"(?!abc$)(?=.*[aeiouAEIOU]|.+y.|[^x]{2,}y).{3,}|an|at|by|is|of|on|to|.*[^\x00-\x7f].*")
_ABBREVIATION = re.compile(
    r"[nμmck][mgsLl]|[mkMG](?:[JWVNB]|Hz|Pa|eV|Wh)|Hz|Pa|eV|ft|in|yds?|mi|lbs?|oz|hrs?|yrs?|mph|kph|rpm|sq|cc|[ap]\.?m"
)
_MATH_MODE_WORD = re.compile(
    r"[cmk]m|kg|ft|in|m[lL]|lbs?|oz|mph|Hz|sq|per|day|min|(?=.*[aeiou])(?!abcd).{4,}|.*[^\x00-\x7f].*"
)
_UNIT_LETTERS = frozenset("mgshlLNJWVKAFC")
_UNSPACED_UNIT = re.compile(r"[^\x00-\x7f]|%|/[a-z]{3}|(?:[cmk]m|kg|ft|m[lL]|lbs?|oz|mph|m/s)\b")
_SYNONYMS = {
    **{"meter": "m", "metre": "m", "gram": "g", "liter": "L", "litre": "L", "l": "L", "ml": "mL", "second": "s"},
    **{"sec": "s", "minute": "min", "hour": "h", "hr": "h", "inch": "in", "inche": "in", "foot": "ft", "feet": "ft"},
    **{"yard": "yd", "mile": "mi", "mph": "mi/h", "pound": "lb", "ounce": "oz", "degree": "°", "radian": "rad"},
    **{"percent": "%", "per": "/", "newton": "N", "joule": "J", "watt": "W", "volt": "V", "kelvin": "K", "ohm": "Ω"},
    **{"celsiu": "C", "fahrenheit": "F", "kilo": "k", "centi": "c", "milli": "m", "squared": "^2", "cubed": "^3"},
}


def split_unit(text: str, text_mode_words: frozenset[str], is_math_mode: bool) -> tuple[str, str]:
    r"""Return the value in `text`, and its unit in canonical form, which is empty if there is none.

    `text_mode_words` are the words that were inside `\text{}`. With `is_math_mode`, other short words are variables.
    """
    for start in _UNIT_START.finditer(text):
        value, suffix = text[: start.start()], text[start.start() :]
        is_function_argument = suffix.startswith("°") and re.search("sin|cos|tan|cot|sec|csc", value)
        if not is_function_argument and _is_unit(suffix, text_mode_words - {"i", "e"}, is_math_mode):
            return value, _canonicalize_unit(suffix)
    return text, ""


@functools.lru_cache(maxsize=1024)
def _is_unit(suffix: str, text_mode_words: frozenset[str], is_math_mode: bool) -> bool:
    is_balanced = all(suffix.count(left) == suffix.count(right) for left, right in ("()", "{}"))
    if not (is_balanced and _UNIT.fullmatch(suffix)) or VALUE_MODIFIER.search(suffix):
        return False
    if not (suffix.startswith(" ") or _UNSPACED_UNIT.match(suffix)):
        return False
    words = _WORD.findall(re.sub(r"° ?[CF]\b|\b(?:a|m/s)(?= [a-z]{3})|\bm/s\b|(?<=[a-z]{2})/[a-z]\b", " ", suffix))
    words = [word for word in words if word not in text_mode_words]
    if is_math_mode:
        return all(_MATH_MODE_WORD.fullmatch(word) for word in words)
    letters = [word for word in words if not (_ABBREVIATION.fullmatch(word) or _NATURAL_WORD.fullmatch(word))]
    return not letters or (len(letters) == 1 and letters[0] in _UNIT_LETTERS and suffix[0] == " ")


@functools.lru_cache(maxsize=1024)
def _canonicalize_unit(unit: str) -> str:
    """Return `unit` abbreviated and in the singular: `square centimeters` becomes `cm^2`."""

    def abbreviate_word(match: re.Match[str]) -> str:
        word = match[0].lower().removesuffix("s") if len(match[0]) > 3 else re.sub("(?<=..)s$", "", match[0])
        return _SYNONYMS.get(word, word)

    unit = re.sub(r"\b(kilo|centi|milli)(?=\w)", r"\1 ", re.sub(r"[.(){}]", "", unit))
    unit = re.sub(r"\bcubic (.+)", r"\1^3", re.sub(r"\bsq(?:uare)? (.+)", r"\1^2", unit))
    return re.sub(r"[ *]", "", re.sub(r"[A-Za-z]+", abbreviate_word, unit))
