"""Formatting of tables and times in prompts."""

from collections.abc import Iterable


def format_lines(lines: Iterable[object]) -> str:
    """Join the `lines` of a table or a log, with a line break before the first and after the last."""
    return "".join(f"\n{line}" for line in lines) + "\n"


def format_time(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}"
