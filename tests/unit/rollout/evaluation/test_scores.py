"""Scores, comparisons and task selection, on hand-written dumps."""

import re
from dataclasses import replace

import pytest
import tiny
from sample_episodes import SETTINGS, TASKS, make_text_episode, write_dump

from envs.errors import InputError
from envs.rewards.constant_baseline import score_constant_answers
from envs.settings import EnvSettings
from envs.tasks import Task, write_tasks
from rollout.evaluation.evaluate import evaluate
from rollout.evaluation.overlap import hash_problems, select_untrained
from rollout.evaluation.scores import compare_runs, read_scores, summarize_scores
from rollout.evaluation.tables import format_comparison_table, format_score_table, format_training_summary
from rollout.evaluation.task_selection import select_eval_tasks
from rollout.metrics import RolloutMetrics
from rollout.run.manifest import compute_task_fingerprint
from rollout.settings import RolloutSettings
from rollout.types import Group, StopReason


def write_reward_dump(directory, rewards, tasks=TASKS, settings=SETTINGS):
    groups = [[make_text_episode(task, reward)] * 2 for task, reward in zip(tasks, rewards, strict=False)]
    return write_dump(directory, *groups, settings=settings, tasks=tasks)


def test_compare_runs_pairs_tasks_by_content_instead_of_id(tmp_path):
    renamed = [replace(TASKS[1], task_id="t0"), replace(TASKS[0], task_id="t1"), replace(TASKS[2], gold="2")]
    greedy_settings = SETTINGS.model_copy(update={"sampling": SETTINGS.sampling.model_copy(update={"temperature": 0})})
    report = compare_runs(
        write_reward_dump(tmp_path / "a", [0, 0.5, 1, 1]),
        write_reward_dump(tmp_path / "b", [0.75, 0.25, 0], renamed, greedy_settings),
    )
    reward = report["all"]["reward"]
    assert [reward[name] for name in ("before", "after", "mean", "up", "down")] == [0.25, 0.5, 0.25, 2, 0]
    text = format_comparison_table(report)
    assert "2 tasks of the first run, and 1 of the second" in text
    assert "sampling.temperature was 0.7, and then 0" in text
    with pytest.raises(InputError, match="no scored task in common"):
        compare_runs(tmp_path / "a", write_reward_dump(tmp_path / "c", [1], renamed[2:]))


def test_unbounded_rewards_get_t_interval_and_significant_change_is_marked(tmp_path):
    before, after = (
        write_reward_dump(tmp_path / "a", [-5, 0, 5, 10]),
        write_reward_dump(tmp_path / "b", [-3, 2.5, 7, 11.5]),
    )
    assert summarize_scores(read_scores(before).tasks, {})["all"]["reward"]["high"] == pytest.approx(12.771, abs=1e-3)
    assert "+2.000*  +1.350..+2.650" in format_comparison_table(compare_runs(before, after))


def test_episode_counts_as_one_attempt_without_has_attempts(tmp_path):
    custom_settings = SETTINGS.model_copy(update={"env": SETTINGS.env.model_copy(update={"name": "mine.py:Game"})})
    episode = make_text_episode(TASKS[0], 0, turns=3)._replace(reward=1)
    [task] = read_scores(write_dump(tmp_path, [episode], settings=custom_settings)).tasks
    assert (
        RolloutMetrics({"": False})
        .add_groups([Group("g", TASKS[0], [episode])])
        .compute_means()["first_attempt_reward"]
        == 1
    )
    assert (task.scores["pass@1"], task.scores["attempts"], "pass@2" in task.scores) == (1, 1, False)


def test_constant_baseline_finds_most_common_of_many_golds():
    tasks = [
        Task(task_id=str(n), prompt="?", gold=str(n if n % 4 else 777), grader={"type": "int"}) for n in range(20_000)
    ]
    best_answer, answer_sequence, scores = score_constant_answers(tasks, 1)
    assert (best_answer, answer_sequence, sum(reward for _, reward in scores)) == ("777", ["777"], 5001)


@pytest.mark.parametrize(
    ("baseline", "verdict"),
    [(0.1, "beats that"), (0.45, "is higher, though not significantly"), (0.5, "does not beat")],
)
def test_training_summary_compares_final_reward_with_constant_baseline(baseline, verdict, tmp_path):
    tasks = tiny.make_tasks(20)
    before = write_reward_dump(tmp_path / "before", [0] * 20, tasks)
    after = write_reward_dump(tmp_path / "after", [0, 1] * 10, tasks)
    report = summarize_scores(read_scores(after).tasks, {task.task_id: {"guess_reward": baseline} for task in tasks})
    *_, reward_row, note = format_training_summary(compare_runs(before, after), report).splitlines()
    assert re.fullmatch(rf"reward +20 +0.000 +0.500 +\+0.500\* +\S+ +{baseline:.3f}", reward_row)
    assert note.startswith(f"The final reward {verdict}")


def test_compare_runs_detects_small_consistent_gain(tmp_path):
    before, after = (
        write_reward_dump(tmp_path / "a", [0.10, 0.11, 0.10, 0.11]),
        write_reward_dump(tmp_path / "b", [0.15, 0.15, 0.14, 0.16]),
    )
    assert compare_runs(before, after)["all"]["reward"]["low"] > 0.03


def test_evaluate_scores_only_test_rows_of_existing_collection(tmp_path):
    rows = [TASKS[0], replace(TASKS[1], split="dev"), replace(TASKS[2], split="test")]
    write_tasks(rows, tmp_path / "tasks.jsonl")
    policy = {"base_url": "http://127.0.0.1:9/v1"}
    settings = RolloutSettings(env={"tasks": tmp_path / "tasks.jsonl"}, policy=policy, group_size=2)
    scores = evaluate(
        settings, write_reward_dump(tmp_path / "out", [1, 0.5, 0.25], settings.env.load_tasks(), settings)
    )
    assert (scores["all"]["episodes"], scores["all"]["reward"]["mean"], scores["failed_episodes"]) == (2, 0.25, 0)
    report = compare_runs(tmp_path / "out", tmp_path / "out")
    assert (report["all"]["tasks"], report["missing"]) == (1, [0, 0])


@pytest.mark.parametrize("name", ["quant_desk", "mine.py:Game"])
def test_select_eval_tasks_without_file_avoids_training_tasks_unless_stored(name):
    training = (env := EnvSettings(name=name)).load_tasks()
    tasks, scored = select_eval_tasks(env, None, ())
    assert tasks == scored == select_untrained(scored, hash_problems(training, env), env)
    assert len(scored) == len(training)
    assert select_eval_tasks(env, None, [compute_task_fingerprint(scored[0])]) == (scored, scored)
    assert select_eval_tasks(env, None, [compute_task_fingerprint(training[0])]) == (training, training)


def test_select_eval_tasks_excludes_training_and_validation_tasks_given_test_tasks(tmp_path):
    copy, test = (replace(task, task_id=f"x{task.task_id}", split="test") for task in TASKS[:2])
    held_out = [copy, test, replace(TASKS[2], split="dev")]
    for name, tasks in (("combined", [TASKS[0], *held_out]), ("train", TASKS[:1]), ("held", held_out)):
        write_tasks(tasks, tmp_path / f"{name}.jsonl")
    for name, held_out_path in (("combined", None), ("train", tmp_path / "held.jsonl")):
        _, scored = select_eval_tasks(EnvSettings(tasks=tmp_path / f"{name}.jsonl"), held_out_path, ())
        assert [task.task_id for task in scored] == ["xt1"]
    assert len(select_eval_tasks(EnvSettings(tasks=tmp_path / "elsewhere.jsonl"), tmp_path / "held.jsonl", ())[1]) == 2


def test_compare_runs_pairs_duplicate_tasks_and_reports_missing_episodes(tmp_path):
    tasks = [TASKS[0], replace(TASKS[0], task_id="again"), TASKS[1]]
    report = compare_runs(
        write_reward_dump(tmp_path / "a", [0, 0.5, None], tasks), write_reward_dump(tmp_path / "b", [1, 1], tasks)
    )
    assert (report["all"]["tasks"], report["all"]["reward"]["mean"]) == (2, 0.75)
    assert "0 episodes of the first, and 2 of the second" in format_comparison_table(report)


def test_proportion_interval_is_bounded_and_valid_rate_equals_training_metric(tmp_path):
    solved, failed = make_text_episode(TASKS[0], 1), make_text_episode(TASKS[0], 0, turns=3)
    failed = failed._replace(turns=[turn._replace(valid=False) for turn in failed.turns])
    summary = summarize_scores(read_scores(write_dump(tmp_path, *[[solved, failed]] * 3)).tasks, {})["all"]
    assert 0 < summary["pass@1"]["low"] < 0.5 < summary["pass@1"]["high"] < 1
    assert (
        summary["valid_rate"]["mean"]
        == RolloutMetrics().add_groups([Group("g", TASKS[0], [solved, failed])]).compute_means()["valid_rate"]
    )


def test_truncation_rate_equals_the_training_metric_and_is_omitted_if_unknown(tmp_path):
    long_episode = make_text_episode(TASKS[1], 0, turns=4)
    long_episode.turns[1] = long_episode.turns[1]._replace(stop_reason=StopReason.MAX_TOKENS)
    groups = [
        [make_text_episode(TASKS[0], 0, stop=StopReason.MAX_TOKENS), make_text_episode(TASKS[0], 1)],
        [long_episode] * 2,
    ]
    report = summarize_scores(read_scores(write_dump(tmp_path, *groups)).tasks, {})
    metrics = RolloutMetrics().add_groups(Group("g", TASKS[0], episodes) for episodes in groups)
    assert report["all"]["cut_rate"]["mean"] == metrics.compute_means()["cut_rate"] == 0.375
    assert "37.5% of completions were truncated" in format_score_table(report | {"guesses": None, "failed_episodes": 0})
    # Rows without `truncated`: first those of one turn, whose stop reason implies it, and then the others.
    for shard, expected in zip(sorted(tmp_path.glob("data/*")), ([0.5, 0.25], [None, None]), strict=True):
        shard.write_text(re.sub(r'"truncated":\[.*?\],', "", shard.read_text()))
        assert [task.scores.get("cut_rate") for task in read_scores(tmp_path).tasks] == expected


def test_resume_rejects_replaced_model_weights(tmp_path):
    settings = RolloutSettings(policy={"model": tiny.save_model(tmp_path / "model")}, group_size=2)
    write_reward_dump(tmp_path / "out", [1], settings=settings)
    tiny.save_model(tmp_path / "model")
    write_reward_dump(tmp_path / "out", [], settings=settings)
    tiny.make_model(seed=1).save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"the weights in policy\.model have changed"):
        write_reward_dump(tmp_path / "out", [], settings=settings)


def test_constant_baseline_is_reported_only_for_a_subset_that_it_covers(tmp_path):
    first, second = read_scores(write_reward_dump(tmp_path, [0, 1])).tasks
    tasks = [first._replace(label="questions"), second._replace(label="code")]
    report = summarize_scores(tasks, {first.task_id: {"guess_reward": 0.75}})
    assert ("guess_reward" in report["all"], report["label"]["questions"]["guess_reward"]) == (False, 0.75)
    assert "guesses" in format_score_table(report | {"guesses": None, "failed_episodes": 0})
