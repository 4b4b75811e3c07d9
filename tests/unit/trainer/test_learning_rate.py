import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from trainer.learning_rate import compute_learning_rate
from trainer.settings import TrainerSettings


@given(st.sampled_from(["constant", "linear", "cosine"]), st.integers(0, 12), st.integers(1, 10))
def test_schedule_equals_that_of_transformers_except_for_a_nonzero_first_step(schedule, warmup_steps, last_step):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    name = schedule.replace("constant", "constant_with_warmup")
    [get_factor] = transformers.get_scheduler(name, optimizer, warmup_steps, last_step).lr_lambdas
    settings = TrainerSettings(learning_rate=0.5, warmup_steps=warmup_steps, schedule=schedule)
    for step in range(1, last_step + 1):
        expected = 0.5 * (step / warmup_steps if step <= warmup_steps else get_factor(step - 1))
        assert 0 < compute_learning_rate(settings, step, last_step) == pytest.approx(expected)
