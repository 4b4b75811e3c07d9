from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.output import resolve_run_location
from rollout_cli.parameters import ConfigFile, RolloutFlags, RunOutput
from rollout_cli.progress import ProgressDisplay


def collect(config: ConfigFile = None, /, *, out: RunOutput = None, flags: RolloutFlags = RolloutSettings()) -> None:
    """Run a group of episodes for each task, and write them to a dump."""
    settings = load_settings(RolloutSettings, config, flags)
    location, resume_command = resolve_run_location(out, "collect")
    with ProgressDisplay("episode", resume_command, line_interval_seconds=5) as progress:
        from rollout.collect import collect

        collect(settings, location, progress.report_progress)
    print(f"The episodes are in {location / 'data'}")
