import random
from statistics import fmean

import pytest

from rollout.dump.rows import encode_json_lines
from trainer.notices import NoticeLogger, detect_notices

HEALTHY_CURVES = {
    "success": lambda progress: 0.2 + 0.5 * progress,
    "term": lambda _: 0.1,
    "entropy": lambda progress: 0.4 - 0.3 * progress,
    "truncation": lambda progress: 0.1 - 0.05 * progress,
}


def simulate_steps(seed=0, step_count=60, **curves):
    """Return the metrics of steps of 32 episodes. `curves` map the run's progress in [0, 1] to expected values."""
    rng, steps = random.Random(seed), []
    for step in range(1, step_count + 1):
        values = {name: curve(step / step_count) for name, curve in (HEALTHY_CURVES | curves).items()}
        success, truncation = (
            fmean(rng.random() < values[name] for _ in range(32)) for name in ("success", "truncation")
        )
        metrics = {"reward": success + values["term"], "success_rate": success, "cut_rate": truncation}
        steps.append({"step": step, "entropy": values["entropy"] * rng.uniform(0.5, 1.5), **metrics})
    return steps


@pytest.mark.parametrize(
    "curves",
    [
        {},
        {"success": lambda _: 0.3},
        {"term": lambda progress: 0.2 * progress},
        {"success": lambda progress: min(1, 4 * progress), "entropy": lambda progress: 0.4 * (1 - progress) ** 3},
    ],
    ids=["improving", "flat", "term rises with success", "solved"],
)
def test_healthy_run_has_no_notice_at_any_step(curves):
    for seed in range(5):
        steps = simulate_steps(seed, **curves)
        assert [notice for count in range(len(steps) + 1) for notice in detect_notices(steps[:count])] == []


@pytest.mark.parametrize(
    ("kind", "curves"),
    [
        ("reward", {"success": lambda progress: 0.3 - 0.05 * progress, "term": lambda progress: 0.6 * progress}),
        ("entropy", {"entropy": lambda progress: 0.4 * (1 - progress) ** 3}),
        ("truncation", {"truncation": lambda progress: 0.4 * progress}),
        ("truncation", {"truncation": lambda progress: abs(progress - 0.45)}),
    ],
)
def test_unhealthy_trend_has_its_notice(kind, curves):
    for seed in range(5):
        [notice] = detect_notices(simulate_steps(seed, **curves))
        assert notice.kind == kind
        assert notice.fragment.startswith("view=episodes&from_step=51&to_step=60")


def test_missing_or_non_finite_metrics_have_no_notice():
    assert detect_notices([{"step": step, "entropy": float("nan")} for step in range(1, 41)]) == []


def test_logger_uses_steps_from_before_resume_and_logs_once(tmp_path, caplog):
    steps = [{"step": step, "cut_rate": 0.5 * (step > 10)} for step in range(1, 31)]
    (tmp_path / "metrics.jsonl").write_bytes(encode_json_lines(*steps[:19]))
    logger = NoticeLogger(tmp_path)
    for metrics in steps[19:]:
        logger.record_step(metrics)
    [message] = caplog.messages
    assert message.startswith("Between steps 1-10 and 11-20, truncated completions rose from 0% to 50%.")
    assert message.endswith("/#view=episodes&from_step=11&to_step=20&sort=tokens")
