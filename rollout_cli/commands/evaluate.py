"""`rollout eval`."""

from envs.errors import RolloutError
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.output import resolve_run_location
from rollout_cli.parameters import ConfigFile, RolloutFlags, RunOutput
from rollout_cli.progress import ProgressDisplay, escape_control_characters
from trainer.settings import TrainSettings


def evaluate(config: ConfigFile = None, /, *, out: RunOutput = None, flags: RolloutFlags = RolloutSettings()) -> None:
    """Collect episodes, and score the model against constant-answer baselines.

    In the settings file, eval.tasks takes precedence over env.tasks.
    """
    settings = load_settings(RolloutSettings, config, flags)
    held_out_file = None if flags.env.tasks else load_settings(TrainSettings, config).eval.tasks
    location, resume_command = resolve_run_location(out, "eval")
    with ProgressDisplay("episode", resume_command, line_interval_seconds=5) as progress:
        from rollout.evaluation.evaluate import evaluate
        from rollout.evaluation.tables import format_score_table

        scores = evaluate(settings, location, progress.report_progress, held_out_file)
    print(escape_control_characters(format_score_table(scores)))
    print(f"The scores are in {location / 'eval.json'}")
    if scores["failed_episodes"]:
        raise RolloutError(f"{location / 'failures.jsonl'} lists the failed episodes. To retry them: {resume_command}")
