import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from sample_episodes import make_text_episode

from rollout.types import Group, StopReason
from trainer.advantages import compute_advantages, compute_grpo_advantages

TASK = tiny.make_tasks(1)[0]


def make_group(*turn_rewards):
    """Return a group with an episode for each list in `turn_rewards`."""
    episodes = [
        make_text_episode(TASK, max(filter(None, rewards), default=0), len(rewards)) for rewards in turn_rewards
    ]
    for episode, rewards in zip(episodes, turn_rewards, strict=True):
        episode.turns[:] = [turn._replace(reward=reward) for turn, reward in zip(episode.turns, rewards, strict=True)]
    return Group("g", TASK, episodes)


def list_comparison_groups(group, *, by_attempt):
    """Return, for each call of the estimator on `group`, the turn count and the reward of each segment."""
    calls = []
    result = compute_advantages(group, by_attempt=by_attempt, estimator=lambda values: calls.append(values) or values)
    turn_counts = (segment.turn_slice.stop - segment.turn_slice.start for segment in result.segments)
    return [[(next(turn_counts), reward) for reward in rewards] for rewards in calls]


@given(st.floats(-1e6, 1e6), st.integers(1, 9))
def test_equal_rewards_have_zero_advantages(reward, group_size):
    assert compute_grpo_advantages([reward] * group_size) == [0] * group_size


def test_group_advantages_are_standardized_rewards():
    assert compute_grpo_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-3)
    assert compute_grpo_advantages([1, 0, 0, 0], scale=False) == [0.75, -0.25, -0.25, -0.25]


def test_retries_earn_full_episode_reward_but_not_first_attempt_reward():
    group = make_group([1], [0, 1], [0, 0, 1])
    assert list_comparison_groups(group, by_attempt=False) == [[(1, 1), (2, 1), (3, 1)]]
    assert list_comparison_groups(group, by_attempt=True) == [[(1, 1), (1, 0), (1, 0)], [(1, 1), (1, 0)], [(1, 1)]]


def test_tool_call_turns_belong_to_the_following_attempt():
    group = make_group([None, None, 0.5, None, 1], [0, None])
    assert list_comparison_groups(group, by_attempt=True) == [[(3, 0.5), (1, 0)], [(2, 1), (1, 0)]]


@pytest.mark.parametrize(("first_reward", "expected"), [(-5, [-5, -1, -5]), (5, [5, 1, 0])])
def test_abandoned_episode_gets_lowest_reward_only_if_it_is_negative(first_reward, expected):
    abandoned = make_text_episode(TASK, 0, stop=StopReason.MAX_TURNS)
    abandoned.turns[0] = abandoned.turns[0]._replace(reward=None, valid=False)
    group = Group("g", TASK, [make_text_episode(TASK, first_reward), make_text_episode(TASK, expected[1]), abandoned])
    assert [reward for _, reward in list_comparison_groups(group, by_attempt=False)[0]] == expected


@pytest.mark.parametrize("by_attempt", [False, True])
def test_compute_advantages_rejects_unscored_episode(by_attempt):
    with pytest.raises(AssertionError, match="unscored"):
        compute_advantages(Group("g", TASK, [make_text_episode(TASK, None)]), by_attempt=by_attempt)
