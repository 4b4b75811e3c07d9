"""`compute_advantages` and `build_samples` on random groups, against a reference implementation."""

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from rollout.types import Episode, Group, StopReason, Turn
from trainer.advantages import compute_advantages
from trainer.data.samples import build_samples, mask_truncated_turns

VERSION = 1


def make_random_episode(rng):
    turns, end, version = [], 0, VERSION - int(rng.integers(2))
    for _ in range(rng.integers(1, 5)):
        start = end + int(rng.integers(1, 4))
        end = start + int(rng.integers(1, 4))
        logprobs, reward = -rng.random(end - start, np.float32), [None, None, -1, 0, 0.5, 1][rng.integers(6)]
        is_valid = bool(rng.integers(2))
        turns.append(Turn(start, end, StopReason.DONE, 0, 0, logprobs, version, reward=reward, valid=is_valid))
        version = min(VERSION, version + int(rng.integers(2)))
    reward = max((turn.reward for turn in turns if turn.reward is not None), default=0)
    stop_reason = [StopReason.DONE, StopReason.MAX_TURNS][rng.integers(2)]
    return Episode(rng.integers(100, size=end, dtype=np.int32), turns, [], (), reward, stop_reason, 0)


def list_segments(episodes, *, by_attempt):
    """Return the comparison group's index, the episode's index, the turns and the reward of each segment."""
    segments, lowest_reward = [], min(episode.reward for episode in episodes)
    for episode_index, episode in enumerate(episodes):
        if by_attempt:
            attempts = [[]]
            for turn in episode.turns:
                attempts[-1].append(turn)
                if turn.reward is not None:
                    attempts.append([])
            segments += [(n, episode_index, turns, turns[-1].reward or 0) for n, turns in enumerate(attempts) if turns]
        else:
            is_unscored = all(turn.reward is None for turn in episode.turns)
            is_abandoned = is_unscored + (episode.stop_reason == "max_turns") + (not episode.turns[-1].valid) >= 2
            reward = lowest_reward if is_abandoned and lowest_reward < 0 else episode.reward
            segments.append((0, episode_index, episode.turns, reward))
    return sorted(segments, key=lambda segment: segment[:2])


@given(st.integers(0, 2**32), st.integers(1, 5), st.booleans())
def test_samples_of_random_group_match_reference(seed, group_size, by_attempt):
    rng = np.random.default_rng(seed)
    episodes = [make_random_episode(rng) for _ in range(group_size)]
    result = compute_advantages(Group("g", tiny.make_tasks(1)[0], episodes), by_attempt=by_attempt)

    segments, variances, trained_indices = list_segments(episodes, by_attempt=by_attempt), [], set()
    for sample, (key, episode_index, turns, reward) in zip(build_samples(result, VERSION), segments, strict=True):
        rewards = [other_reward for other_key, _, _, other_reward in segments if other_key == key]
        advantage = (reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4) if len(rewards) > 1 else 0
        positions = [position for turn in turns for position in range(turn.start, turn.end)]
        assert sample.tokens.tolist() == episodes[episode_index].tokens[: turns[-1].end].tolist()
        assert sample.loss_mask.tolist() == [position in positions for position in range(turns[-1].end)]
        assert sample.advantages[positions].tolist() == pytest.approx([advantage] * len(positions))
        assert sample.sampler_logprobs[positions].tolist() == [value for turn in turns for value in turn.logprobs]
        assert sample.is_on_policy == all(turn.first_version == VERSION for turn in turns)
        dumped = [turn.advantage for turn in result.group.episodes[episode_index].turns if turn.start in positions]
        assert dumped == pytest.approx([advantage] * len(turns))
        variances.append(np.var(rewards))
        trained_indices |= {episode_index} if advantage else set()
    assert result.reward_variance == pytest.approx(max(variances))
    assert result.trained_episode_count == len(trained_indices)


@given(st.integers(0, 2**32), st.booleans())
def test_masking_removes_truncated_tokens_and_keeps_other_advantages(seed, by_attempt):
    rng, episodes = np.random.default_rng(seed), []
    for episode in (make_random_episode(rng) for _ in range(3)):
        stop_reasons = rng.choice(list(StopReason)[:3], len(episode.turns), p=[0.7, 0.2, 0.1])
        turns = [
            turn._replace(stop_reason=StopReason(reason))
            for turn, reason in zip(episode.turns, stop_reasons, strict=True)
        ]
        episodes.append(episode._replace(turns=turns))
    result = compute_advantages(Group("g", tiny.make_tasks(1)[0], episodes), by_attempt=by_attempt)

    masked_samples = build_samples(mask_truncated_turns(result), VERSION)
    expected, segments = [], list_segments(episodes, by_attempt=by_attempt)
    for sample, (_, _, turns, _) in zip(build_samples(result, VERSION), segments, strict=True):
        if not turns[-1].truncated:
            positions = [position for turn in turns if not turn.truncated for position in range(turn.start, turn.end)]
            expected.append((positions, sample.advantages[positions].tolist()))
    assert [
        (sample.positions.tolist(), sample.advantages[sample.positions].tolist()) for sample in masked_samples
    ] == expected


@pytest.mark.parametrize(
    ("truncated", "fields", "expected"),
    [
        pytest.param([True, False], {"is_reply_truncated": True}, [], id="truncated reply before the last call"),
        pytest.param([False, True], {}, [0], id="complete reply before a truncated call"),
        pytest.param([False, False], {"is_reply_truncated": True, "error": "KeyError"}, [0, 1], id="crash"),
        pytest.param([False, True], {"is_reply_truncated": True, "error": "KeyError"}, [], id="crash on truncation"),
    ],
)
def test_masking_of_agent_episode_follows_its_graded_reply(truncated, fields, expected):
    turns = [
        Turn(2 * index + 1, 2 * index + 2, StopReason.MAX_TOKENS if is_truncated else StopReason.DONE, 0, 0)
        for index, is_truncated in enumerate(truncated)
    ]
    episode = Episode(np.zeros(4, np.int32), turns, [], (), 0.0, StopReason.DONE, 0, reply="", **fields)
    result = compute_advantages(Group("g", tiny.make_tasks(1)[0], [episode]), by_attempt=False)
    [masked] = mask_truncated_turns(result).group.episodes
    assert [index for index, turn in enumerate(masked.turns) if turn.advantage is not None] == expected
