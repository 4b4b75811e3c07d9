"""Means over tasks, with 95% confidence intervals. A task counts once, since its episodes are not independent."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

_Z = 1.959964
type PseudoCounts = Sequence[tuple[float, float]]
"""(value, weight) pairs that are added to a sample. They keep the interval wide when few tasks differ."""
PROPORTION_PSEUDO_COUNTS: PseudoCounts = ((0, _Z**2 / 2), (1, _Z**2 / 2))
"""The Agresti-Coull adjustment, for values from 0 to 1."""
DIFFERENCE_PSEUDO_COUNTS: PseudoCounts = ((-1, 0.5), (0, 1), (1, 0.5))
"""The Agresti-Min adjustment, for paired differences of proportions."""


class MeanEstimate(TypedDict):
    mean: float
    low: float | None
    high: float | None


def estimate_mean(
    values: Sequence[float], pseudo_counts: PseudoCounts = (), lower_bound: float = -math.inf
) -> MeanEstimate:
    """Return the mean of `values`, with the Wald interval adjusted by `pseudo_counts`.

    Without `pseudo_counts`, use Student's t interval, clipped at `lower_bound`. A single value then has no interval.
    """
    mean, count = float(np.mean(values)), len(values)
    if not pseudo_counts:
        if count < 2:
            return {"mean": mean, "low": None, "high": None}
        margin = get_t_quantile(count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
        return {"mean": mean, "low": max(lower_bound, mean - margin), "high": mean + margin}
    points, weights = np.array([*((value, 1) for value in values), *pseudo_counts]).T
    center = float(np.average(points, weights=weights))
    margin = _Z * math.sqrt(np.average((points - center) ** 2, weights=weights) / weights.sum())
    low, high = min(mean, center - margin), max(mean, center + margin)
    return {"mean": mean, "low": max(low, pseudo_counts[0][0]), "high": min(high, pseudo_counts[-1][0])}


def get_t_quantile(degrees: int) -> float:
    """Return the 0.975 quantile of Student's t with `degrees` degrees of freedom, within 0.001."""
    # SciPy is not a dependency, because `transformers` would then import it in every actor.
    if degrees < 5:
        return (12.7062, 4.3027, 3.1824, 2.7764)[degrees - 1]
    return _Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3 + 1.5895 / degrees**4


def compute_pass_at_k(k: int, episode_count: int, solved_count: int) -> float:
    """Return the probability that `k` of `episode_count` episodes, drawn without replacement, include a solved one."""
    return 1 - math.comb(episode_count - solved_count, k) / math.comb(episode_count, k)
