import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rollout.runtime import disable_gc_for_imports
from rollout_cli.config import load_settings, select_settings
from rollout_cli.output import resolve_run_location
from rollout_cli.parameters import ConfigFile, RunOutput
from rollout_cli.progress import ProgressDisplay
from trainer.sft.settings import APPLICABLE_SETTINGS, SftSettings

if TYPE_CHECKING:
    SftFlags = SftSettings
else:
    SftFlags = select_settings(SftSettings, APPLICABLE_SETTINGS)

_NO_FLAGS = SftFlags()


def sft(
    config: ConfigFile = None, /, *, out: RunOutput = None, flags: Annotated[SftFlags, Parameter(name="*")] = _NO_FLAGS
) -> None:
    """Fine-tune a model on conversations, or on the correct episodes of a run."""
    settings = load_settings(SftSettings, config, flags)
    location, resume_command = resolve_run_location(out, "sft")
    with ProgressDisplay("step", resume_command, line_interval_seconds=1) as progress:
        with disable_gc_for_imports():
            from trainer.sft.loop import fine_tune

        fine_tune(settings, location, progress.report_progress)
    print(f"The model is in {location / 'model'}")
    print("To view the run:", shlex.join(["rollout", "view", str(location if isinstance(location, Path) else out)]))
