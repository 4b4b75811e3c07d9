"""Measure the training time to a held-out first-attempt score, on the suites of `suites.py`.

Each run appends its curve to the results file, which is then summarized and plotted; runs that it already holds are
skipped. Evaluation and start-up are not timed. The arm `trl` is TRL's GRPOTrainer, which has one attempt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from bench_options import find_tcmalloc
from learning_curves import MAX_TOKENS, Curve, CurveRecorder, FinishedError, report_results
from suites import SUITES

from envs.tasks import write_tasks
from rollout.service import RolloutService
from trainer.loop import train
from trainer.settings import TrainSettings

ARMS: dict[str, dict[str, Any]] = {
    "uniform": {"group_size": 8, "trainer": {"credit": "episode", "focus": False}},
    "one-attempt": {"group_size": 8, "trainer": {"retry": "never", "focus": False}},  # TRL's algorithm.
    "retry-always": {"group_size": 8, "trainer": {"retry": "always"}},
    "default": {"trainer": {}},
}
MAX_STEPS = 1000


def run_arm(arm: str, seed: int, recorder: CurveRecorder, learning_rate: float, directory: Path) -> Curve:
    write_tasks(recorder.suite.training_tasks, directory / "tasks.jsonl")
    settings = TrainSettings.model_validate(
        ARMS[arm]
        | {"seed": seed, "steps": MAX_STEPS, "traces": False, "sampling": {"max_tokens": MAX_TOKENS}}
        | {"env": {"tasks": directory / "tasks.jsonl", **recorder.suite.env}}
        | {"trainer": ARMS[arm]["trainer"] | {"checkpoint_every": MAX_STEPS, "learning_rate": learning_rate}}
    )
    services: list[RolloutService] = []

    def record_step(step: int, total: int, metrics: dict[str, float]) -> None:
        [service] = services
        assert service.runner.renderer
        seconds, renderer = metrics["step_seconds"], service.runner.renderer
        recorder.record_step(seconds, renderer, lambda requests: service.generate_on_each_replica(requests)[0])

    with suppress(FinishedError):
        train(settings, directory / "run", record_step, on_start=services.append)
    return recorder.curve


def run_trl(suite: str, seed: int, options: argparse.Namespace) -> Curve:
    arguments = suite, seed, options.every, options.max_seconds, options.learning_rate
    command = [sys.executable, str(Path(__file__).with_name("bench_learning_trl.py")), *map(str, arguments)]
    output = subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": find_tcmalloc()})
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, help="the results, as JSONL; the plot is written beside them"
    )
    parser.add_argument("--suites", nargs="+", default=list(SUITES), choices=SUITES)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=[*ARMS, "trl"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="tune on seeds from 100")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--max-seconds", type=float, default=900, help="the maximum training time of a run")
    parser.add_argument("--every", type=int, default=4, help="the number of steps between evaluations")
    options = parser.parse_args()
    runs: list[dict[str, Any]] = [*map(json.loads, options.out.open())] if options.out.exists() else []
    for suite, seed, arm in product(options.suites, options.seeds, options.arms):
        run = {"suite": suite, "arm": f"{arm} at {options.learning_rate:g}", "seed": seed}
        if any(run.items() <= other.items() for other in runs):
            continue
        print(run, flush=True)
        recorder = CurveRecorder(SUITES[suite](seed), options.every, options.max_seconds)
        with tempfile.TemporaryDirectory() as directory:
            if arm == "trl":
                curve = run_trl(suite, seed, options)
            else:
                curve = run_arm(arm, seed, recorder, options.learning_rate, Path(directory))
        runs.append(run | {"target": recorder.suite.target, "curve": curve})
        options.out.write_text("".join(json.dumps(run) + "\n" for run in runs))
    report_results(runs, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
