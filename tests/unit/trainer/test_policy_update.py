import random
from functools import partial
from types import SimpleNamespace

import tiny
from hypothesis import given
from hypothesis import strategies as st
from sample_episodes import make_tool_episode

from rollout.types import Group
from trainer.advantages import compute_advantages, compute_grpo_advantages
from trainer.policy_update import PolicyUpdate


class RecordingLearner:
    loss_function = SimpleNamespace(skips_zero_advantages=True)

    def __init__(self):
        self.advantages, self.token_counts, self.prefetch_count = [], [], 0

    def prefetch_gradients(self, samples):
        self.prefetch_count += 1
        self.advantages += [sample.advantages.tolist() for sample in samples]

    def train_step(self, samples, token_count, learning_rate):
        self.advantages += [sample.advantages.tolist() for sample in samples]
        self.token_counts.append(token_count)
        return {}


def make_group(index, *, has_signal):
    [task], rng = tiny.make_tasks(1), random.Random(index)
    turns = (episode := make_tool_episode(task)).turns
    rewarded_turns = [[turn._replace(reward=rng.random() * has_signal) for turn in turns] for _ in range(3)]
    return Group(str(index), task, [episode._replace(turns=turns) for turns in rewarded_turns])


def run_update(groups, arrival_order):
    learner = RecordingLearner()
    estimate = partial(compute_advantages, by_attempt=True, estimator=compute_grpo_advantages)
    update = PolicyUpdate(learner, estimate, version=0, min_prefetch_groups=2)
    for count in range(len(arrival_order)):
        update.prefetch_gradients(arrival_order[:count])
    metrics = update.apply_gradients(groups, learning_rate=1e-6)
    metrics.pop("learn_seconds", None)
    return learner.prefetch_count, (sorted(learner.advantages), learner.token_counts, metrics)


@given(st.lists(st.booleans(), max_size=7), st.randoms())
def test_learner_receives_same_samples_and_token_count_for_any_arrival_order(signals, rng):
    groups = [make_group(index, has_signal=has_signal) for index, has_signal in enumerate(signals)]
    prefetch_count, actual = run_update(groups, rng.sample(groups, len(groups)))
    assert actual == run_update(groups, [])[1]
    assert len(actual[1]) == any(signals)
    if signals and all(signals):
        assert prefetch_count == (len(groups) - 1) // 2
