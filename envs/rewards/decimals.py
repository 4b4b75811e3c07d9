"""Parsing of decimal numbers, without rounding."""

import re
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, InvalidOperation

EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])

_NUMBER = re.compile(
    r"""(?: (?<!\w) (?P<sign>[-+]) )?                             # the hyphen in "part-5" is not a sign
        [$€£]?
        (?P<digits>
            (?: (?: [1-9]\d{0,2} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
            (?: [eE][-+]?\d+ )?
        )
        (?P<power> \s* (?:\^|\*\*) \s? [-(]? \d )?""",
    re.VERBOSE | re.ASCII,
)


def parse_first_number(text: str) -> Decimal | None:
    """Return the first number in `text`, or None if there is none."""
    return _parse_match(_NUMBER.search(text.replace("\N{MINUS SIGN}", "-")))


def parse_number(text: str) -> Decimal | None:
    """Return the value of `text`, or None unless all of it is one number."""
    return _parse_match(_NUMBER.fullmatch(text.replace("\N{MINUS SIGN}", "-")))


def _parse_match(match: re.Match[str] | None) -> Decimal | None:
    # A power is not evaluated, and its base alone would be an incorrect value.
    if not match or match["power"]:
        return None
    try:
        return Decimal((match["sign"] or "") + match["digits"].replace(",", ""))
    except InvalidOperation:
        return None
