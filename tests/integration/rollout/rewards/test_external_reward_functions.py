"""TRL's own reward functions, and graders that use signals as Math-Verify does."""

import pytest
from reward_groups import get_rewards, run_group
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

from envs.errors import RolloutError

MATH_VERIFY_SOURCE = """
import signal
from math_verify import parse, verify

def grade(reply, task):
    return verify(parse(f"${task.gold}$"), parse(reply))

async def hide_errors(completions, solution, log_metric, **kwargs):
    log_metric("count", len(completions))
    try:
        return [float(verify(parse(f"${gold}$"), parse(text))) for text, gold in zip(completions, solution)]
    except Exception:
        return [0.0] * len(completions)

def time_out(reply, task):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while True:
        pass
"""
MATH_ROW = {"problem": "Half of one?", "solution": r"\frac{1}{2}"}


@pytest.mark.parametrize("prompt", ["Write.", [{"role": "user", "content": "Write."}]])
def test_functions_of_trl_run_unchanged(tmp_path, prompt):
    rewards = ["trl.rewards:think_format_reward", get_soft_overlong_punishment(4, 2), get_repetition_penalty_reward()]
    group = run_group(tmp_path, [["<think>a b</think> c"], ["a"]], {"prompt": prompt}, rewards=rewards)
    assert [list(episode.terms.values()) for episode in group.episodes] == [[1, -0.5, 0], [0, 0, 0]]
    assert list(group.episodes[0].terms)[:2] == ["think_format_reward", "soft_overlong_punishment_reward"]


def test_functions_that_use_signals_run_unchanged(tmp_path):
    (path := tmp_path / "graders.py").write_text(MATH_VERIFY_SOURCE)
    env = {"grader": f"{path}:grade", "rewards": [f"{path}:hide_errors"], "attempts": 1}
    group = run_group(tmp_path, [[r"So $\boxed{0.5}$"], [r"So $\boxed{2}$"]], MATH_ROW, **env)
    assert (get_rewards(group), group.episodes[0].terms["hide_errors/count"]) == ([2, 0], 2)
    with pytest.raises(RolloutError, match=r"graders\.py:\d+: ZeroDivisionError"):
        run_group(tmp_path, [["a"]], MATH_ROW, grader=f"{path}:time_out")


@pytest.mark.long
def test_accuracy_reward_of_trl_is_a_grader(tmp_path):
    row = MATH_ROW | {"solution": r"$\frac{1}{2}$"}
    group = run_group(tmp_path, [[r"\boxed{2}", r"\boxed{0.5}"]], row, grader="trl.rewards:accuracy_reward")
    assert [turn.correct for turn in group.episodes[0].turns] == [False, True]
