"""The benchmark's points as a table, as JSON and as a plot."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from envs.support.storage import Location, write_file, write_json
from envs.support.text_table import format_table
from rollout.bench.sweep import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SWEPT_SETTINGS = ("replicas", "workers", "concurrency")
_COLUMNS = {
    **dict.fromkeys(_SWEPT_SETTINGS, ("", "{}")),
    "episodes_per_second": ("episodes/s", "{:,.1f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}"),
    "p50_seconds": ("p50 s", "{:.3f}"),
    "p99_seconds": ("p99 s", "{:.3f}"),
    "cache_hits": ("cache hits", "{:.0%}"),
    "policy_idle": ("idle", "{:.0%}"),
    "driver_ms_per_episode": ("driver ms", "{:.3f}"),
    "scaling": ("", "{:.0%}"),
}
_PANELS = {
    "episodes_per_second": "Episodes per second",
    "p99_seconds": "Episode latency in seconds, 99th percentile",
    "policy_idle": "Policy idle fraction",
}


def format_results(points: Sequence[Point]) -> str:
    rows = [[heading or name for name, (heading, _) in _COLUMNS.items()]]
    for point in points:
        rows.append(
            ["-" if point[name] is None else template.format(point[name]) for name, (_, template) in _COLUMNS.items()]
        )
    return f"{_format_title(points)}\n{format_table(rows)}"


def plot_results(points: Sequence[Point]) -> "Figure":
    """Plot `points` against the first setting that varies, with a line for each combination of the others."""
    from matplotlib.figure import Figure

    x_axis = next((name for name in _SWEPT_SETTINGS if len({point[name] for point in points}) > 1), "replicas")
    other_settings = [name for name in _SWEPT_SETTINGS if name != x_axis]
    lines = defaultdict(list)
    for point in sorted(points, key=lambda point: point[x_axis]):
        combination = {name: point[name] for name in other_settings}
        if x_axis == "replicas" and point["default_concurrency"]:  # It grows with the replicas.
            combination["concurrency"] = "default"
        lines[", ".join(f"{name} {value}" for name, value in combination.items())].append(point)

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(_format_title(points))
    panels = figure.subplots(1, len(_PANELS))
    for panel, (name, title) in zip(panels, _PANELS.items(), strict=True):
        for label, line in lines.items():
            panel.plot([point[x_axis] for point in line], [point[name] for point in line], "o-", label=label)
        panel.set(title=title, xlabel=x_axis, xticks=sorted({point[x_axis] for point in points}))
        panel.set_ylim(0, 1 if name == "policy_idle" else 1.1 * max(point[name] for point in points))
    if x_axis == "replicas":
        for index, line in enumerate(lines.values()):
            linear = [point["episodes_per_second"] / point["scaling"] for point in line]
            panels[0].plot([point[x_axis] for point in line], linear, ":k", label=None if index else "linear")
    panels[0].legend()
    return figure


def save_results(points: Sequence[Point], directory: Location) -> None:
    write_json(directory / "bench.json", points, indent=2)
    write_file(directory / "bench.txt", format_results(points).encode() + b"\n")
    plot_results(points).savefig(image := io.BytesIO(), format="png", dpi=120)
    write_file(directory / "bench.png", image.getvalue())


def _format_title(points: Sequence[Point]) -> str:
    first = points[0]
    title = f"Backend: {first['backend']}{' (simulated)' * first['simulated']}. Median of {len(first['runs'])}."
    is_inflated = not first["simulated"] and any(point["tasks_repeat"] for point in points)
    return title + " Tasks repeat, which inflates prefix cache hits." * is_inflated
