from pathlib import Path
from typing import Literal

from cyclopts.types import PositiveInt

from envs.tasks import has_same_tasks, write_tasks
from rollout_cli.output import resolve_output_file
from rollout_cli.parameters import Overwrite


def tasks(
    *,
    out: Path,
    instances: PositiveInt = 1,
    seed: int = 0,
    split: Literal["train", "test"] = "train",
    overwrite: Overwrite = False,
) -> None:
    """Generate instances of each Quant Desk task family.

    Args:
        out: The JSONL file to write.
        instances: The number of instances of each of the 36 families.
        seed: The random seed of the instances.
        split: The split to generate. A test instance never has the prompt of a train instance, for any seeds.
    """
    from envs.quant_desk import generate_tasks
    from rollout.run.directory import check_overwrite

    path = resolve_output_file(out)
    # A script that is rerun to resume training regenerates the same tasks, which must not need --overwrite.
    is_unchanged = path.is_file() and has_same_tasks(path, generate_tasks(instances, seed, split))
    check_overwrite(path, overwrite=overwrite or is_unchanged)
    print(f"Wrote {write_tasks(generate_tasks(instances, seed, split), path)} tasks to {out}")
