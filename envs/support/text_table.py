"""Tables for a terminal or a text file."""

from collections.abc import Sequence
from itertools import zip_longest


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` with the first column left-aligned and the others right-aligned. A row may omit trailing cells."""
    first_width, *widths = (max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return "\n".join("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)
