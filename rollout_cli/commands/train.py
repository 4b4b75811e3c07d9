import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from envs.errors import InputError
from envs.support.storage import Location, list_directory, report_corruption
from rollout.runtime import disable_gc_for_imports
from rollout_cli.config import load_settings
from rollout_cli.output import resolve_run_location
from rollout_cli.parameters import ConfigFile, RunOutput, TrainFlags
from rollout_cli.progress import ProgressDisplay, escape_control_characters
from trainer.settings import TrainSettings


def train(config: ConfigFile = None, /, *, out: RunOutput = None, flags: TrainFlags = TrainSettings()) -> None:
    """Train a model with GRPO."""
    settings = load_settings(TrainSettings, config, flags)
    settings.check_trainable()
    location, resume_command = resolve_run_location(out, "train")
    with ProgressDisplay("step", resume_command) as progress:
        from trainer.data.partition import load_run_tasks

        tasks = load_run_tasks(settings, location)  # Before the slow imports, so that invalid tasks fail at once.
        with disable_gc_for_imports():
            from trainer import loop

        loop.train(settings, location, progress.report_progress, tasks=tasks)
    directories = list_directory(location / "eval")
    _print_summary(directories)
    print(f"The model is in {location / 'model'}")
    uri_options = "".join(out.partition("?")[1:]) if out and not isinstance(location, Path) else ""
    if evaluations := [f"{directory}{uri_options}" for directory in directories]:
        print(f"The best model on the held-out tasks is in {location / 'best'}")
        print("To compare:", shlex.join(["rollout", "compare", evaluations[0], evaluations[-1]]))
    print("To view the run:", shlex.join(["rollout", "view", f"{location}{uri_options}"]))


def _print_summary(directories: Sequence[Location]) -> None:
    """Print the scores of the first and the last evaluation in `directories`, or a warning with the reason not to."""
    from rollout.evaluation.scores import compare_runs
    from rollout.evaluation.tables import format_training_summary

    # Distillation writes no eval.json for tasks without a gold.
    if len(directories) < 2 or not (path := directories[-1] / "eval.json").exists():
        return
    try:
        comparison = compare_runs(directories[0], directories[-1])
        with report_corruption(path):
            summary = format_training_summary(comparison, json.loads(path.read_bytes()))
    except InputError as error:  # Training has succeeded, so the command must not fail.
        print(escape_control_characters(f"The held-out scores cannot be compared: {error}"), file=sys.stderr)
    else:
        print(summary, end="\n\n")
