"""Task families, and the rounding rules that all instances share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext
from typing import Any, Literal, NamedTuple

from envs.quant_desk.families.seeded_random import SeededRandom
from envs.rewards.graders import make_grader
from envs.rewards.json_answer import ANSWER_FORMAT

ANSWER_INSTRUCTION = f"Send only {ANSWER_FORMAT}, holding the bare value without units."
PRECISIONS = ("the nearest integer", "1 decimal", "2 decimals", "3 decimals", "4 decimals")
MIDPOINT_MARGIN = Decimal("0.05")
"""The minimum distance of a value from a rounding midpoint, in units of its last printed digit."""

INT_GRADER = {"type": "int"}
STRING_GRADER = {"type": "string"}

# Golds must not depend on the caller's decimal context.
_DECIMAL_CONTEXT = Context(prec=28, rounding=ROUND_HALF_EVEN)


def make_num_spec(rel_tol: float) -> dict[str, Any]:
    return {"type": "num", "rel_tol": rel_tol}


class AmbiguousInstanceError(Exception):
    """An instance without a unique correct answer. The generator draws another."""


def round_unambiguous(value: Decimal, decimals: int) -> Decimal:
    """Round `value` to `decimals`. Raise near a midpoint, where the rounding method would decide the last digit."""
    if abs(abs(value.scaleb(decimals)) % 1 - Decimal("0.5")) < MIDPOINT_MARGIN:
        raise AmbiguousInstanceError
    return round(value, decimals)


class DecimalAnswer(NamedTuple):
    """An unrounded answer, and the number of decimals that the prompt requests."""

    value: Decimal
    decimals: int


Problem = tuple[str, int | str | DecimalAnswer]
"""A question and its answer."""


@dataclass(frozen=True)
class Family:
    id: str
    domain: str
    difficulty: str
    grader: dict[str, Any]
    generate_problem: Callable[[SeededRandom], Problem]

    def draw_instance(self, rng: SeededRandom) -> tuple[str, str]:
        """Return a prompt and its gold, drawn with `rng`, or raise `AmbiguousInstanceError`."""
        with localcontext(_DECIMAL_CONTEXT):
            question, answer = self.generate_problem(rng)
            if not isinstance(answer, DecimalAnswer):
                return f"{question} {ANSWER_INSTRUCTION}", str(answer)
            gold = f"{round_unambiguous(*answer):f}"
        if make_grader(self.grader, gold)(str(answer.value)) != 1:
            raise AmbiguousInstanceError
        return f"{question} Report it to {PRECISIONS[answer.decimals]}. {ANSWER_INSTRUCTION}", gold


@dataclass(frozen=True)
class Domain:
    name: str
    families: list[Family] = field(default_factory=list)

    def register_family(
        self, family_id: str, difficulty: Literal["easy", "medium"], grader: dict[str, Any]
    ) -> Callable[[Callable[[SeededRandom], Problem]], None]:
        """Return a decorator that registers a problem generator as the family `family_id`."""
        return lambda generate: self.families.append(Family(family_id, self.name, difficulty, grader, generate))
