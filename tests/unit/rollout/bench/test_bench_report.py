import json

from rollout.bench.report import format_results, plot_results, save_results
from rollout.bench.sweep import compute_medians
from rollout.settings import RolloutSettings


def make_point(replicas, speed, **overrides):
    return {
        "backend": "scripted",
        "simulated": True,
        "replicas": replicas,
        "workers": 1,
        "concurrency": 256 * replicas,
        "default_concurrency": True,
        "tasks_repeat": False,
        "episodes_per_second": speed,
        "tokens_per_second": 10 * speed,
        "p50_seconds": 1,
        "p99_seconds": 2,
        "cache_hits": None,
        "policy_idle": 0.25,
        "driver_ms_per_episode": 0.05,
        "scaling": speed / replicas / 100,
        "runs": [{}] * 3,
    } | overrides


def test_medians_are_none_for_metric_missing_from_any_run():
    assert compute_medians([{"a": 9, "b": 1}, {"a": 1, "b": None}, {"a": 2, "b": 1}]) == {"a": 2, "b": None}


def test_built_in_benchmark_tasks_have_distinct_prompts():
    assert len({task.prompt for task in RolloutSettings().env.spec.generate_benchmark_tasks(100)}) == 100


def test_saved_table_json_and_plot_mark_simulated_results(tmp_path):
    save_results(points := [make_point(1, 100), make_point(4, 360)], tmp_path)
    title, _, _, row = (tmp_path / "bench.txt").read_text().splitlines()
    assert title == "Backend: scripted (simulated). Median of 3."
    assert " ".join(row.split()) == "4 1 1024 360.0 3,600 1.000 2.000 - 25% 0.050 90%"
    assert json.loads((tmp_path / "bench.json").read_text()) == points
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert (figure := plot_results(points)).get_suptitle() == title
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 100], [4, 360]], [[1, 100], [4, 400]]]


def test_table_title_warns_of_repeated_tasks():
    title, _, row = format_results(
        [make_point(1, 100, backend="vllm", simulated=False, cache_hits=0.8, tasks_repeat=True)]
    ).split("\n")
    assert title == "Backend: vllm. Median of 3. Tasks repeat, which inflates prefix cache hits."
    assert row.split()[7] == "80%"
