from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from sample_episodes import make_text_episode

from rollout.types import Group
from trainer.advantages import compute_advantages
from trainer.data.task_priorities import MIN_KEEP_PROBABILITY, TaskPriorities
from trainer.data.task_sampler import iterate_shuffled_tasks


def make_group_advantages(task, *rewards):
    return compute_advantages(
        Group("g", task, [make_text_episode(task, reward) for reward in rewards]), by_attempt=True
    )


@given(st.integers(1, 9), st.integers(0, 20), st.integers(0, 3))
def test_shuffle_yields_each_task_once_per_epoch_when_resumed_with_more_tasks(task_count, stop_index, added_count):
    shuffled_tasks = iterate_shuffled_tasks(tiny.make_tasks(task_count), 0, (0, -1))
    entries = [next(shuffled_tasks) for _ in range(stop_index + 1)]
    shuffled_tasks = iterate_shuffled_tasks(tiny.make_tasks(task_count + added_count), 0, entries[-1][0])
    entries += [next(shuffled_tasks) for _ in range(40)]
    sampled = [(epoch, task.task_id) for (epoch, _), task in entries]
    assert len(set(sampled)) == len(sampled)
    assert set(sampled) >= {(epoch, f"t{index}") for epoch in range(sampled[-1][0]) for index in range(task_count)}


def test_priorities_follow_recent_reward_variance_of_task_and_family():
    [task], priorities = tiny.make_tasks(1), TaskPriorities()
    hard, solved = replace(task, task_id="hard", domain="hard"), replace(task, task_id="solved")
    priorities.record_groups([make_group_advantages(hard, 0, 0)])
    assert priorities.build_keep_probability()(hard) == 1

    results = make_group_advantages(hard, 0, 0), make_group_advantages(task, 0, 1), make_group_advantages(solved, 1, 1)
    priorities.record_groups(results * 30)
    get_keep_probability = priorities.build_keep_probability()
    assert get_keep_probability(replace(hard, task_id="unseen")) == MIN_KEEP_PROBABILITY
    assert get_keep_probability(solved) == pytest.approx(0.2, abs=0.01)
    assert min(get_keep_probability(task), get_keep_probability(replace(task, task_id="unseen"))) >= 1

    priorities.record_groups([make_group_advantages(hard, 0, 1)] * 3)
    assert priorities.build_keep_probability()(hard) >= 1
