from sample_episodes import TASKS, make_tool_episode

from rollout.metrics import RolloutMetrics
from rollout.types import Group


def test_entropy_is_mean_negative_logprob_of_sampled_tokens():
    group = Group("g", TASKS[0], [make_tool_episode(TASKS[0])])
    assert RolloutMetrics().add_groups([group]).compute_means()["entropy"] == 0.375
