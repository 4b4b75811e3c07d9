"""The differences between runs' settings, and between two evaluations' task scores."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from envs.support.storage import Location
from rollout_cli.viewer.episodes import PAGE_SIZE, check_offset


def list_differing_settings(settings_by_run: Sequence[dict[str, Any]]) -> dict[str, list[str | None]]:
    """Return the JSON value in each run of every setting that differs. It is None for a run without that setting."""
    flattened = [dict(_flatten_settings(settings)) for settings in settings_by_run]
    rows = {name: [settings.get(name) for settings in flattened] for name in sorted(set().union(*flattened))}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def list_task_changes(before: Location, after: Location, offset: int) -> dict[str, Any]:
    """Return the page at `offset` of the gained and the lost tasks, paired and scored as in `rollout compare`."""
    from rollout.evaluation.scores import pair_runs

    runs, pairs = pair_runs(before, after)
    name = "pass@1" if all("pass@1" in task.scores for pair in pairs for task in pair) else "reward"
    rows: list[dict[str, Any]] = [
        {
            "tasks": [task.task_id for task in pair],
            "scores": [task.scores[name] for task in pair],
            "change": round(pair[1].scores[name] - pair[0].scores[name], 9),
        }
        for pair in pairs
    ]
    rows.sort(key=lambda row: -abs(row["change"]))
    sides = {"Gained": [row for row in rows if row["change"] > 0], "Lost": [row for row in rows if row["change"] < 0]}
    check_offset("offset", offset, max(map(len, sides.values())))
    pages = {
        side: {"total": len(side_rows), "page_size": PAGE_SIZE, "rows": side_rows[offset : offset + PAGE_SIZE]}
        for side, side_rows in sides.items()
    }
    unpaired_count = sum(len(run.tasks) - len(pairs) for run in runs)
    return {"score": name, "paired": len(pairs), "unpaired": unpaired_count, "sides": pages}


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)
