"""The `policy.max_cost` rule, which the driver and the endpoint client both apply."""

from dataclasses import dataclass

from envs.errors import CostLimitError


@dataclass(slots=True)
class CostLimit:
    max_cost: float | None
    spent: float = 0.0
    """The run's total endpoint cost, including the cost before a resume."""
    spent_elsewhere: float = 0.0
    """The part of the total that other clients have spent, if `spent` omits it."""

    @property
    def is_reached(self) -> bool:
        return self.max_cost is not None and self.spent + self.spent_elsewhere >= self.max_cost

    def raise_if_reached(self) -> None:
        if self.is_reached:
            raise CostLimitError(
                f"The cost limit is reached: {self.spent + self.spent_elsewhere:.6g} spent, and policy.max_cost is "
                f"{self.max_cost:g}. Increase it to continue."
            )


JUDGE_COST_LIMIT = CostLimit(None)
"""The account that all judges in this env worker share."""


def exchange_judge_cost(max_cost: float | None, spent_elsewhere: float) -> float:
    """Give this process's judges the run's limit and its other costs, and return what they have spent."""
    JUDGE_COST_LIMIT.max_cost, JUDGE_COST_LIMIT.spent_elsewhere = max_cost, spent_elsewhere
    return JUDGE_COST_LIMIT.spent
