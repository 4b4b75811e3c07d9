import itertools
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.evaluation.confidence_intervals import (
    DIFFERENCE_PSEUDO_COUNTS,
    PROPORTION_PSEUDO_COUNTS,
    compute_pass_at_k,
    estimate_mean,
    get_t_quantile,
)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_equals_mean_over_all_k_subsets(solved, k):
    k = min(k, len(solved))
    assert compute_pass_at_k(k, len(solved), sum(solved)) == pytest.approx(
        mean(map(any, itertools.combinations(solved, k)))
    )


def test_estimate_mean_matches_textbook_intervals():
    assert estimate_mean([1, 2, 3]) == pytest.approx({"mean": 2, "low": -0.484, "high": 4.484}, abs=1e-3)
    assert estimate_mean([1] * 5 + [0] * 15, PROPORTION_PSEUDO_COUNTS) == pytest.approx(
        {"mean": 0.25, "low": 0.108, "high": 0.472}, abs=1e-3
    )
    assert [get_t_quantile(n) for n in (5, 10, 30, 1000)] == pytest.approx([2.571, 2.228, 2.042, 1.962], abs=1e-3)
    assert estimate_mean([1, 2, 3], lower_bound=0)["low"] == 0
    assert estimate_mean([7]) == {"mean": 7, "low": None, "high": None}


def test_interval_stays_wide_when_all_of_few_tasks_fail():
    assert estimate_mean([0] * 4, PROPORTION_PSEUDO_COUNTS) == pytest.approx(
        {"mean": 0, "low": 0, "high": 0.546}, abs=1e-3
    )
    assert estimate_mean([0] * 4, DIFFERENCE_PSEUDO_COUNTS)["high"] > 0.3


@pytest.mark.parametrize("task_count", [5, 36, 300])
@pytest.mark.parametrize("shape", [(0.05, 2), (0.3, 0.3), (4, 4)])
def test_interval_has_nominal_coverage_with_heterogeneous_tasks(task_count, shape):
    rng, true_mean = np.random.default_rng(0), shape[0] / sum(shape)
    before, after = rng.binomial(4, rng.beta(*shape, (300, task_count)), (2, 300, task_count)) / 4
    for runs, pseudo_counts, expected in (
        (before, PROPORTION_PSEUDO_COUNTS, true_mean),
        (after - before, DIFFERENCE_PSEUDO_COUNTS, 0),
    ):
        estimates = (estimate_mean(run, pseudo_counts) for run in runs)
        assert mean(estimate["low"] <= expected <= estimate["high"] for estimate in estimates) > 0.92
