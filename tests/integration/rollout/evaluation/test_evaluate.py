"""`rollout eval` and `rollout compare`, against a mock endpoint with known completions."""

import json
from collections import Counter

import pytest
import tiny
from mock_endpoint import make_completion, make_error_response, serve_mock_endpoint
from processes import ROLLOUT, run_process

from envs.tasks import Task, write_tasks
from rollout.evaluation.evaluate import evaluate
from rollout.evaluation.tables import format_score_table
from rollout.settings import RolloutSettings

GOLDS = {"sure": "7", "second": "7", "half": "8", "junk": "900", "rejected": "7"}
HELD_OUT = [
    Task(task_id=name, prompt=name, gold=gold, split="test", domain="sums" if gold == "7" else "dates\x1b[2J")
    for name, gold in GOLDS.items()
]


def serve_scripted_answers():
    episode_counts = Counter()

    def make_response(body):
        name, is_first = body["messages"][1]["content"], len(body["messages"]) == 2
        episode_counts[name] += is_first
        is_correct = {"sure": True, "second": not is_first, "half": is_first and episode_counts[name] % 2}.get(name)
        if name == "rejected":
            return make_error_response(400, "not this one")
        return make_completion("junk" if name == "junk" else tiny.format_action(GOLDS[name] if is_correct else 1))

    return serve_mock_endpoint(lambda body: make_response(body) if len(body["messages"]) > 1 else make_completion("OK"))


@pytest.fixture(scope="module")
def evaluation(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    write_tasks([*tiny.make_tasks(2), *HELD_OUT], directory / "tasks.jsonl")
    with serve_scripted_answers() as server:
        policy = {"base_url": server.url, "model": "m"}
        env = {"tasks": directory / "tasks.jsonl", "reply": "json"}
        settings = RolloutSettings(env=env, policy=policy, group_size=4)
        return directory / "out", evaluate(settings, directory / "out")


def test_evaluate_returns_hand_computed_scores(evaluation):
    out, scores = evaluation
    assert json.loads((out / "eval.json").read_text()) == scores
    means = {name: value["mean"] if isinstance(value, dict) else value for name, value in scores["all"].items()}
    assert means == pytest.approx(
        {"tasks": 4, "episodes": 16, "pass@1": 1.5 / 4, "pass@2": (1 + 5 / 6) / 4, "pass@4": 2 / 4}
        | {"first_attempt_reward": 1.5 / 4, "reward": 2.5 / 4, "valid_rate": 3 / 4, "attempts": 2, "tokens": 20}
        | {"cut_rate": 0, "guess_pass@1": 2 / 4, "guess_reward": 1}
    )
    assert (scores["failed_episodes"], scores["guesses"]) == (4, {"pass@1": "7", "reward": ["7", "8", "900"]})
    sums = scores["domain"]["sums"]
    assert (sums["tasks"], sums["reward"]["mean"], sums["pass@1"]["mean"], sums["guess_pass@1"]) == (2, 1, 0.5, 1)
    assert scores["difficulty"]["unrated"] == scores["all"]

    lines = format_score_table(scores).splitlines()
    assert dict(zip(lines[0].split(), lines[1].split()[1:], strict=True)) == {
        **{"tasks": "4", "pass@1": "0.38", "guess@1": "0.50", "pass@4": "0.50", "reward": "0.62", "guesses": "1.00"},
        **{"valid": "0.75", "truncated": "0.00", "attempts": "2.0", "tokens": "20"},
    }
    assert "by difficulty" not in lines
    assert "4 episodes failed on infrastructure errors" in lines[-1]


def test_compare_command_prints_table_and_escapes_control_codes(evaluation):
    output = run_process(ROLLOUT, "compare", evaluation[0], evaluation[0]).stdout
    assert output.splitlines()[1].split()[:5] == ["pass@1", "4", "0.375", "0.375", "+0.000"]
    assert "\x1b" not in output
    assert r"dates\x1b[2J" in output
