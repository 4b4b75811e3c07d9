"""Text tables of an evaluation, and of a comparison of two."""

import json
from collections.abc import Iterator
from typing import Any

from envs.support.text_table import format_table
from rollout.evaluation.scores import LABELS, Report

_HEADINGS = {
    "valid_rate": "valid",
    "cut_rate": "truncated",
    "gave_up": "gave up",
    "guess_pass@1": "guess@1",
    "guess_reward": "guesses",
}
_SUMMARY_SCORES = ("valid_rate", "first_attempt_reward", "pass@1", "reward")
_DECIMALS = {"attempts": 1, "tokens": 0}


def format_score_table(report: Report) -> str:
    overall = report["all"]
    pass_names = [name for name in overall if name.startswith("pass@")]
    column_order = ["pass@1", "guess_pass@1", *pass_names[1:][-1:], "reward", "guess_reward", "gave_up", "valid_rate"]
    column_order += ["cut_rate", "attempts", "tokens", *(name for name in overall if name.count("/") == 1)]
    names = [name for name in column_order if any(name in summary for _, summary in _iterate_summaries(report))]
    rows = [["", "tasks", *(_HEADINGS.get(name, name) for name in names)]]
    for label, summary in _iterate_summaries(report):
        if summary:
            cells = (_format_cell(summary.get(name), _DECIMALS.get(name, 2)) for name in names)
            means, intervals = zip(*cells, strict=True)
            rows += [[label, str(summary["tasks"]), *means], ["", "", *intervals]]
        else:
            rows.append([label])
    notes = [f"{overall['episodes']:,} episodes of {overall['tasks']:,} tasks. Under each mean is its 95% interval."]
    if pass_names:  # Without a grader, no episode is correct or incorrect.
        rates = ", ".join(f"{overall[name]['mean']:.3f} at {name.removeprefix('pass@')}" for name in pass_names)
        notes.append(f"pass@k is the probability that one of k first attempts has a full score: {rates}.")
    if guesses := report["guesses"]:
        best_answer, answer_sequence = json.dumps(guesses["pass@1"]), ", then ".join(map(json.dumps, guesses["reward"]))
        notes.append(f"Constant-answer baseline. For guess@1: {best_answer}. For guesses: {answer_sequence}.")
    if truncation_rate := overall.get("cut_rate", {}).get("mean"):
        hint = "A higher sampling.max_tokens may raise the scores."
        notes.append(f"{truncation_rate:.1%} of completions were truncated. {hint}")
    notes.append(f"{report['failed_episodes']:,} episodes failed on infrastructure errors and are not scored.")
    return "\n".join([format_table(rows), "", *notes])


def format_comparison_table(report: Report) -> str:
    overall = report["all"]
    rows = [["", "tasks", "before", "after", "change", "95% interval", "up", "down"]]
    rows += [_format_change_row(name, overall, name) for name in overall if name != "tasks"]
    for label, summary in list(_iterate_summaries(report))[1:]:
        rows.append(_format_change_row(label, summary, "reward") if summary else [f"reward {label}"])
    notes = ["Tasks are paired. A * marks a change whose interval excludes 0; up and down count tasks."]
    if any(report["unpaired"]):
        notes.append("Unpaired: {} tasks of the first run, and {} of the second.".format(*report["unpaired"]))
    if any(report["missing"]):
        notes.append("Failed or not run: {} episodes of the first, and {} of the second.".format(*report["missing"]))
    for name, values in report["differences"].items():
        notes.append("{} was {}, and then {}.".format(name, *map(json.dumps, values)))
    return "\n".join([format_table(rows), "", *notes])


def format_training_summary(comparison: Report, final_report: Report) -> str:
    """Return a run's main held-out scores before and after training, beside the baseline in its `final_report`."""
    changes, final_scores = comparison["all"], final_report["all"]
    rows = [["Held out", "tasks", "before", "after", "change", "95% interval", "constant answers"]]
    for name in filter(changes.__contains__, _SUMMARY_SCORES):
        baseline, _ = _format_cell(final_scores.get(f"guess_{name}"), 3)
        rows.append([*_format_change_row(name, changes, name)[:-2], baseline])
    lines = [format_table(rows)]
    if "guess_reward" in final_scores:
        reward, baseline_reward = final_scores["reward"], final_scores["guess_reward"]
        if reward["mean"] <= baseline_reward:
            verdict = "does not beat"
        elif reward["low"] is None or reward["low"] <= baseline_reward:
            verdict = "is higher, though not significantly, than"
        else:
            verdict = "beats"
        lines.append(f"The final reward {verdict} that of the best constant answers, which ignore the prompt.")
    return "\n".join(lines)


def _iterate_summaries(report: Report) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each table row's label and summary, which is empty for a heading. Omit a label that has only one value."""
    yield "all", report["all"]
    for label in LABELS:
        if len(report.get(label, ())) > 1:
            yield f"by {label}", {}
            yield from ((f"  {' '.join(name.split())}", summary) for name, summary in report[label].items())


def _format_cell(value: Any, decimals: int) -> tuple[str, str]:
    if not isinstance(value, dict):
        return "-" if value is None else f"{value:.{decimals}f}", ""
    interval = "" if value["low"] is None else f"{value['low']:.{decimals}f}..{value['high']:.{decimals}f}"
    return f"{value['mean']:.{decimals}f}", interval


def _format_change_row(label: str, summary: dict[str, Any], name: str) -> list[str]:
    estimate, decimals = summary[name], 1 if name == "tokens" else 3
    low, high = estimate["low"], estimate["high"]
    is_significant = low is not None and not low <= 0 <= high
    return [
        label,
        str(summary["tasks"]),
        *(f"{estimate[key]:.{decimals}f}" for key in ("before", "after")),
        f"{estimate['mean']:+.{decimals}f}{'*' if is_significant else ' '}",
        "-" if low is None else f"{low:+.{decimals}f}..{high:+.{decimals}f}",
        *(str(estimate[direction]) for direction in ("up", "down")),
    ]
