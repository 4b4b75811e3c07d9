"""Custom tools for the coding environment. List them in env.tools, as in examples/tools.py:days_between."""

import datetime

from envs.tools import FinalResult


def days_between(start: datetime.date, end: datetime.date, inclusive: bool = False) -> int:
    """Count the days from one date to another.

    Args:
        start: The first date, as YYYY-MM-DD.
        end: The last date.
        inclusive: Whether the last date counts too.
    """
    return (end - start).days + inclusive


def submit(task, answer: str) -> FinalResult:
    """Submit the final answer. This ends the episode."""
    return FinalResult("Submitted.", correct=answer.strip() == task.gold)
