import pytest

from envs.quant_desk import prepare_task, score_completion
from envs.tasks import Task

TASK = prepare_task(Task(task_id="t", prompt="p", gold="7"))


@pytest.mark.parametrize(
    "fragment",
    [r"\boxed{", r"\text{", r"\frac{1", "#", "####1", "#### ", "\nA:", "\n", " ", "*", "9^", "1,", "1 ", "9", "("],
)
def test_long_repetitive_completion_scores_zero(fragment):
    # Quadratic time on any of these would exceed the suite's timeout.
    for completion in (fragment * 100_000, f"Answer: 1{fragment * 100_000}x"):
        assert score_completion(TASK, completion, "text") == 0
