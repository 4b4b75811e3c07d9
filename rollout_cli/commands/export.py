from pathlib import Path

from envs.support.storage import resolve_location
from rollout_cli.output import resolve_output_file
from rollout_cli.parameters import Overwrite


def export(
    directory: str,
    /,
    *,
    out: Path,
    min_reward: float | None = None,
    best: bool = False,
    all_steps: bool = False,
    overwrite: Overwrite = False,
) -> None:
    """Write the correct completions of a dump as JSONL for supervised fine-tuning.

    Args:
        directory: A run's directory or URI.
        out: The file to write.
        min_reward: Keep only episodes with at least this reward. By default, a graded episode must be correct.
        best: Keep only the best episode of each task.
        all_steps: With OpenEnv or a custom class, export every valid step, as for a game. By default, only the
            highest-scoring step.
    """
    from rollout.dump.export import export_dump, format_exclusions

    location, path = resolve_location(directory), resolve_output_file(out)
    counts = export_dump(location, path, min_reward, best=best, overwrite=overwrite, all_steps=all_steps)
    print(f"Wrote {counts['written']} episodes to {out}{format_exclusions(counts)}")
