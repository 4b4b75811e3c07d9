"""The data of the overview page: a dump's totals, and a run's curves and scores."""

import json
import math
from typing import Any

from envs.support.storage import Location, read_json_lines, report_corruption
from rollout.metrics import RunningMeans
from rollout_cli.viewer.index import EpisodeIndex
from trainer.notices import detect_notices

_MAX_CURVE_POINTS = 400
_REWARD_BIN_COUNT = 10


def query_totals(index: EpisodeIndex) -> dict[str, Any]:
    [totals] = index.run_query(
        """select count(*) episodes, count(distinct task) tasks, avg(reward) reward, min(reward) low, max(reward) high,
        avg(correct) success_rate, avg(valid_rate) valid_rate, avg(turns) turns, avg(tokens) tokens,
        coalesce(max(rowid), 0) max_id from episodes"""
    )
    low, high = totals.pop("low") or 0, totals.pop("high") or 0
    bin_width = high / _REWARD_BIN_COUNT - low / _REWARD_BIN_COUNT
    totals["reward_bins"] = index.run_query(
        """select count(*) count, min(reward) min_reward, max(reward) max_reward
        from episodes where reward is not null group by round((reward - ?) / ?) order by 2""",
        [low, bin_width],
    )
    queries = {
        "stop_reasons": "select stop_reason name, count(*) count from episodes group by 1 order by 2 desc limit 20",
        "labels": "select label name, count(*) count from episodes where label not null group by 1 limit 500",
        "domains": "select distinct domain name from episodes where domain not null order by 1 limit 500",
        # SQLite takes the bare column from the row that has the minimum.
        "parse_errors": "select count(*) count, min(line) line, message from parse_errors group by file limit 20",
    }
    return totals | {name: index.run_query(sql) for name, sql in queries.items()}


def read_curves(directory: Location) -> dict[str, Any]:
    """Return the evaluations and step metrics of the run in `directory`, the latter averaged into at most 400 bins."""
    steps = read_json_lines(directory / "metrics.jsonl", allow_partial_line=True)
    bin_size = math.ceil(len(steps) / _MAX_CURVE_POINTS) or 1
    points = [_average_steps(steps[start : start + bin_size]) for start in range(0, len(steps), bin_size)]
    evaluations = read_json_lines(directory / "eval.jsonl", allow_partial_line=True)
    curves = {"steps": len(steps), "steps_per_point": bin_size, "metrics": points, "evaluations": evaluations}
    return curves | {"notices": [notice._asdict() for notice in detect_notices(steps)]}


def read_failures_and_scores(directory: Location) -> dict[str, Any]:
    failures, score_table = read_json_lines(directory / "failures.jsonl", allow_partial_line=True), None
    if (path := directory / "eval.json").exists():
        from rollout.evaluation.tables import format_score_table

        with report_corruption(path):
            score_table = format_score_table(json.loads(path.read_bytes()))
    return {"failure_count": len(failures), "last_error": failures and failures[-1].get("error"), "scores": score_table}


def _average_steps(steps: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric's finite values in `steps`. A skipped phase counts as 0 seconds."""
    means = RunningMeans()
    for step in steps:
        metrics = {"learn_seconds": 0, "sync_seconds": 0} | step
        means.add_values((name, value) for name, value in metrics.items() if math.isfinite(value))
    return means.compute_means() | {"step": steps[-1]["step"]}
