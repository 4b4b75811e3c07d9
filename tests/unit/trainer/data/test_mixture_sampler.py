import json
from collections import Counter
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.mixture import add_label
from envs.tasks import Task
from trainer.data.mixture_sampler import MixtureSampler, allocate_groups
from trainer.state import TrainState

SIZES = {"large": 50, "small": 3, "tiny": 1}
TASKS = [
    add_label(Task(task_id=str(index), prompt="?", domain=f"d{index % 2}"), label)
    for label, size in SIZES.items()
    for index in range(size)
]
WEIGHTS = {"large": 1, "small": 2, "tiny": 0.5}


def make_sampler(state=None, weights=WEIGHTS, tasks=TASKS):
    return MixtureSampler(weights, tasks, 0, state or TrainState(), is_prioritized=True)


def store_state(batches, step, lookahead):
    ahead = tuple(position for batch in batches[step : step + lookahead] for position, _ in batch)
    return TrainState.from_record(json.loads(json.dumps(asdict(TrainState(step, 0, batches[step - 1][-1][0], ahead)))))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(1, 40))
def test_allocate_groups_rounds_each_share_without_bias(weights, group_count):
    shares = [weight / sum(weights) * group_count for weight in weights]
    allocations = [allocate_groups(weights, group_count, step) for step in range(1, 301)]
    assert {sum(counts) for counts in allocations} == {group_count}
    for share, counts in zip(shares, zip(*allocations, strict=True), strict=True):
        assert all(abs(count - share) < 1 + 1e-9 for count in counts)
        assert sum(counts) == pytest.approx(300 * share, abs=5)


def test_each_label_completes_an_epoch_before_it_repeats_a_task():
    sampler = make_sampler()
    tasks = [task for _ in range(25) for _, task in sampler.sample_tasks(7)]
    assert Counter(task.label for task in tasks) == {"large": 50, "small": 100, "tiny": 25}
    assert len({task.task_id for task in tasks if task.label == "large"}) == 50


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("step", [1, 2, 9])
def test_resumed_sampler_repeats_the_uninterrupted_order(step, lookahead):
    sampler = make_sampler()
    batches = [sampler.sample_tasks(2) for _ in range(20)]
    resumed = make_sampler(store_state(batches, step, lookahead))
    assert [resumed.sample_tasks(2) for _ in range(step, 20)] == batches[step:]


def test_label_continues_its_epoch_after_weights_and_labels_change():
    sampler = make_sampler()
    batches = [sampler.sample_tasks(7) for _ in range(10)]
    tasks = [add_label(Task(task_id="0", prompt="?"), "added"), *TASKS[:50]]
    resumed = make_sampler(store_state(batches, 10, 0), {"added": 1, "large": 3}, tasks)
    batches += [resumed.sample_tasks(4) for _ in range(10)]
    large_ids = [task.task_id for batch in batches for _, task in batch if task.label == "large"]
    assert len(large_ids) == len(set(large_ids)) == 50


def test_priorities_act_within_a_label_and_keep_the_shares():
    sampler = make_sampler()
    sampler.priorities.families |= {"large/d0/unrated": (0.1, 10), "large/d1/unrated": (0, 10)}
    sampler.priorities.families |= {"small/d0/unrated": (900, 10)}
    tasks = [task for _ in range(100) for _, task in sampler.sample_tasks(7)]
    assert Counter(task.label for task in tasks) == {"large": 200, "small": 400, "tiny": 100}
    domains = Counter(task.domain for task in tasks if task.label == "large")
    assert domains["d0"] > 5 * domains["d1"] > 0
