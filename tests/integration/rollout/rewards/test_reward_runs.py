"""Reward functions in collection and training, on Ray."""

import json

import pytest
from mock_endpoint import make_completion, serve_mock_endpoint
from mock_judge import grade_by_length, make_judge_table
from processes import read_records
from reward_groups import write_rows

from envs.errors import CostLimitError
from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = pytest.mark.usefixtures("cluster")


def read_cost(directory):
    return json.loads((directory / "cost.json").read_text())["spent"]


def test_collection_scores_whole_groups_and_resumes_after_the_judge_reaches_the_cost_limit(tmp_path):
    def count_group(completions, level, **_):
        import signal

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return [len(completions) + value for value in level]

    tasks = write_rows(tmp_path, *({"prompt": f"Write {number}.", "level": 10} for number in range(6)))
    with serve_mock_endpoint(lambda _: make_completion("ab")) as policy, serve_mock_endpoint(grade_by_length) as judge:

        def run_collection(max_cost):
            env = {"tasks": tasks, "rewards": [count_group, make_judge_table(judge)]}
            options = {"base_url": policy.url, "model": "m", "input_price": 0, "output_price": 25_000}
            collect(RolloutSettings(env=env, policy=options | {"max_cost": max_cost}, group_size=4), tmp_path / "out")

        with pytest.raises(CostLimitError):
            run_collection(10)
        assert (len(list(read_rows(tmp_path / "out"))), read_cost(tmp_path / "out")) == (8, 10)
        run_collection(100)
    rows = list(read_rows(tmp_path / "out"))
    assert [row["metadata"]["reward_terms"] for row in rows] == [{"count_group": 14, "judge": 0.2}] * 24
    assert ({row["usage"]["cost"] for row in rows}, read_cost(tmp_path / "out")) == ({1.25}, 30)


def test_training_without_golds_logs_each_term_and_resumes_after_the_cost_limit(tiny_model, tmp_path):
    def count_distinct(completions, completion_ids, trainer_state, **_):
        assert trainer_state.max_steps == 8
        return [len(set(text)) + len(ids) for text, ids in zip(completions, completion_ids, strict=True)]

    rows = [{"prompt": f"Write {number}.", "split": "train" if number else "test"} for number in range(4)]
    tasks, out = write_rows(tmp_path, *rows), tmp_path / "out"
    with serve_mock_endpoint(lambda body: grade_by_length(body, max_score=10)) as judge:

        def run_training(max_cost):
            settings = TrainSettings(
                env={"tasks": tasks, "rewards": [count_distinct, "length", make_judge_table(judge)]},
                policy={"model": tiny_model, "backend": "embedded", "dtype": "float32", "max_cost": max_cost},
                sampling={"max_tokens": 4},
                trainer={"groups_per_step": 1},
                eval={"group_size": 2},
                group_size=4,
                steps=8,
            )
            train(settings, out)

        with pytest.raises(CostLimitError):
            run_training(10)
        assert (len(read_records(out / "metrics.jsonl")), read_cost(out), len(judge.bodies)) == (2, 10, 10)
        run_training(100)
    metrics = read_records(out / "metrics.jsonl")
    assert (len(metrics), read_cost(out), len(judge.bodies)) == (8, 36, 36)
    assert metrics[-1]["policy_version"] > 0
    for record in (*metrics, *read_records(out / "eval.jsonl")):
        terms = [record[f"reward/{name}"] for name in ("count_distinct", "length", "judge")]
        assert record["reward"] == pytest.approx(sum(terms))
