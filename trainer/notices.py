"""Detection of unhealthy trends in a run's metrics, for the terminal and the viewer."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple
from urllib.parse import urlencode

from envs.support.storage import Location, read_json_lines

log = logging.getLogger(__name__)

type Steps = Sequence[Mapping[str, float]]

_METRIC_NAMES = ("reward", "success_rate", "entropy", "cut_rate")
_WINDOW_STEPS = 10
_MIN_T_STATISTIC = 4
_SOLVED_RATE = 0.9
"""At this success rate, success cannot rise much further, and a low entropy is expected."""


class Notice(NamedTuple):
    kind: str
    message: str
    fragment: str
    """The URL fragment of the viewer's page of example episodes."""


class _Change(NamedTuple):
    """A metric's means in two windows of steps, and the standard error of their difference. NaN if it is missing."""

    before: float
    after: float
    standard_error: float

    def is_increase(self, minimum: float = 0, t_statistic: float = _MIN_T_STATISTIC) -> bool:
        return self.after - self.before > max(t_statistic * self.standard_error, minimum)


def detect_notices(steps: Steps) -> list[Notice]:
    """Compare the last ten of `steps`, the records of metrics.jsonl, with the first ten and with ten in the middle."""
    if len(steps) < 2 * _WINDOW_STEPS:
        return []
    recent, notices = steps[-_WINDOW_STEPS:], {}
    step_range = {"view": "episodes", "from_step": recent[0]["step"], "to_step": recent[-1]["step"]}
    for end in (len(steps) // 2, _WINDOW_STEPS):
        earlier = steps[end - _WINDOW_STEPS : end]
        prefix = f"Between steps {_format_step_range(earlier)} and {_format_step_range(recent)}"
        for kind, message, filters in _compare_windows(earlier, recent):
            notices[kind] = Notice(kind, f"{prefix}, {message}", urlencode(step_range | filters))
    return list(notices.values())


class NoticeLogger:
    """Logs each kind of notice once for the run in `directory`, including the steps from before a resume."""

    def __init__(self, directory: Location) -> None:
        steps = read_json_lines(directory / "metrics.jsonl", allow_partial_line=True)
        self._steps = list(map(_select_metrics, steps))
        self._logged_kinds = set[str]()

    def record_step(self, metrics: Mapping[str, float]) -> None:
        self._steps.append(_select_metrics(metrics))
        for notice in detect_notices(self._steps):
            if notice.kind not in self._logged_kinds:
                self._logged_kinds.add(notice.kind)
                # The display rate-limits warnings by their format string, so each has its own.
                url = f"http://127.0.0.1:8200/#{notice.fragment}"
                log.warning(f"{notice.message} For examples, start rollout view on this run and open {url}")


def _select_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: metrics[name] for name in ("step", *_METRIC_NAMES) if name in metrics}


def _compare_windows(earlier: Steps, recent: Steps) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield the kind, the message and the viewer's filters of each notice."""
    reward, success, entropy, truncation = (_measure_change(earlier, recent, name) for name in _METRIC_NAMES)
    if reward.is_increase(0.05) and success.after < _SOLVED_RATE and not success.is_increase(t_statistic=1):
        message = (
            f"the reward rose from {reward.before:.2f} to {reward.after:.2f}, but success did not "
            f"({success.before:.0%} to {success.after:.0%}). The model may be exploiting a reward term."
        )
        yield "reward", message, {"correct": "0", "sort": "reward"}
    score = reward if math.isnan(success.after) else success
    if entropy.after < min(0.05, entropy.before / 5) and score.after < _SOLVED_RATE:
        message = (
            f"entropy collapsed from {entropy.before:.3f} to {entropy.after:.3f}, so the model has stopped exploring. "
            "Lower trainer.learning_rate or raise sampling.temperature."
        )
        yield "entropy", message, {}
    if truncation.is_increase(0.1):
        message = (
            f"truncated completions rose from {truncation.before:.0%} to {truncation.after:.0%}. "
            "Raise sampling.max_tokens, or add the length reward."
        )
        yield "truncation", message, {"sort": "tokens"}


def _measure_change(earlier: Steps, recent: Steps, name: str) -> _Change:
    samples = [[step[name] for step in steps if math.isfinite(step.get(name, math.nan))] for steps in (earlier, recent)]
    if min(map(len, samples)) < _WINDOW_STEPS / 2:
        return _Change(math.nan, math.nan, math.nan)
    before, after = map(fmean, samples)
    return _Change(before, after, math.sqrt(sum(variance(values) / len(values) for values in samples)))


def _format_step_range(steps: Steps) -> str:
    return f"{steps[0]['step']}-{steps[-1]['step']}"
