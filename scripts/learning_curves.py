"""The held-out curves of `bench_learning.py`: their measurement, summary and plot."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from suites import Suite

from envs.quant_desk import SYSTEM_PROMPT, score_completion
from rollout.rendering.renderer import Renderer
from rollout.types import Completion, Request

SAMPLES_PER_TASK, MAX_TOKENS = 4, 16
MAX_SKIPPED_SCORE = 0.1
"""A later held-out set counts as 0, unsampled, if even this score would miss the target. Quant Desk's stays below."""

type Curve = list[dict[str, float]]
type GenerateFunction = Callable[[list[Request]], Sequence[Completion]]


class FinishedError(Exception):
    """The signal to end a run without saving a checkpoint."""


class CurveRecorder:
    def __init__(self, suite: Suite, every: int, max_seconds: float) -> None:
        """Evaluate on `suite` after `every` steps, until its target or `max_seconds` of training."""
        self.suite, self._every, self._max_seconds = suite, every, max_seconds
        self.curve: Curve = []
        self._step, self._seconds = 0, 0.0

    def record_step(self, seconds: float, renderer: Renderer, generate: GenerateFunction) -> None:
        """Count a step of `seconds`, and evaluate with `generate` if that is due. Raise `FinishedError` at the end."""
        self._step, self._seconds = self._step + 1, self._seconds + seconds
        if self._step % self._every and self._seconds < self._max_seconds:
            return
        score = self._evaluate_policy(renderer, generate)
        self.curve.append({"step": self._step, "seconds": round(self._seconds, 1), "score": round(score, 4)})
        print(self.curve[-1], flush=True)
        if score >= self.suite.target or self._seconds >= self._max_seconds:
            raise FinishedError

    def _evaluate_policy(self, renderer: Renderer, generate: GenerateFunction) -> float:
        score = 0.0
        for index, (weight, tasks) in enumerate(self.suite.held_out_sets):
            if index and score + weight * MAX_SKIPPED_SCORE < self.suite.target:
                break
            repeated_tasks = [task for task in tasks for _ in range(SAMPLES_PER_TASK)]
            prompts = [renderer.render_prompt(task.build_prompt_messages(SYSTEM_PROMPT)) for task in repeated_tasks]
            # The requests of one domain share a prefix cache, which holds the system prompt.
            requests = [Request(prompts[n], MAX_TOKENS, n, task.domain) for n, task in enumerate(repeated_tasks)]
            texts = (renderer.parse_completion(completion.tokens)[0].content for completion in generate(requests))
            score += weight * statistics.mean(map(score_completion, repeated_tasks, texts))
        return score


def get_seconds_to_target(curve: Curve, target: float) -> float:
    """Return the interpolated time at which `curve` first reaches `target`, or infinity if it never does."""
    for before, after in pairwise([{"score": 0.0, "seconds": 0.0}, *curve]):
        if after["score"] >= target:
            fraction = (target - before["score"]) / (after["score"] - before["score"])
            return before["seconds"] + fraction * (after["seconds"] - before["seconds"])
    return math.inf


def report_results(runs: list[dict[str, Any]], plot_path: Path) -> None:
    """Print the time to the target of each suite and arm in `runs`, and plot their curves."""
    targets, arms = {run["suite"]: run["target"] for run in runs}, list(dict.fromkeys(run["arm"] for run in runs))
    figure = Figure(figsize=(5 * len(targets), 4), layout="constrained")
    for (suite, target), panel in zip(targets.items(), figure.subplots(1, len(targets), squeeze=False)[0], strict=True):
        for arm_index, arm in enumerate(arms):
            if curves := [run["curve"] for run in runs if (run["suite"], run["arm"]) == (suite, arm)]:
                seconds = [round(get_seconds_to_target(curve, target), 1) for curve in curves]
                print(f"{suite}, {arm}: median {statistics.median(seconds):g} s, by seed {seconds}")
            for index, curve in enumerate(curves):
                points = zip(*((point["seconds"], point["score"]) for point in curve), strict=True)
                panel.plot(*points, ".-", color=f"C{arm_index}", alpha=0.7, label=None if index else arm)
        panel.axhline(target, color="grey", linestyle=":")
        panel.set(title=suite, xlabel="Seconds of training", ylabel="Held-out first-attempt score", xlim=0, ylim=0)
        panel.legend()
    figure.savefig(plot_path, dpi=90)
