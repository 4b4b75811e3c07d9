import random

import pytest
from repository import ROOT

from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings

GUESS = f"{ROOT}/examples/guess.py:Guess"


@pytest.mark.usefixtures("cluster")
def test_collect_runs_guess_example_and_stores_its_hints_and_rewards(tiny_model, tmp_path):
    policy = {"backend": "scripted", "model": tiny_model, "replies": [*"123456789", "pass"]}
    collect(RolloutSettings(env={"name": GUESS, "seeds": 6}, policy=policy), tmp_path)
    rows = list(read_rows(tmp_path))
    assert len(rows) == 48
    assert len({row["metadata"]["reward"] for row in rows}) > 2
    for row in rows:
        secret = str(random.Random(int(row["metadata"]["task_id"].removeprefix("seed-"))).randint(1, 9))
        system_prompt, first_observation, *contents = (message["content"] for message in row["messages"])
        assert (system_prompt[:5], first_observation) == ("Reply", row["prompt"])
        for guess, hint in zip(contents[::2], contents[1::2], strict=False):
            assert hint == ("That is no number." if guess == "pass" else "Higher." if guess < secret else "Lower.")
        assert row["metadata"]["reward"] == pytest.approx((contents[-1] == secret) / row["metadata"]["turns"])
