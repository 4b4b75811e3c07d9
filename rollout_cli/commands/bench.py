from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.parameters import ConfigFile, Overwrite, RolloutFlags
from rollout_cli.progress import ProgressDisplay

SweepValues = Annotated[tuple[PositiveInt, ...], Parameter(consume_multiple=True)]


def bench(
    config: ConfigFile = None,
    /,
    *,
    episodes: PositiveInt = 1024,
    repeats: PositiveInt = 3,
    replicas: Annotated[SweepValues, Parameter(name="--sweep.replicas")] = (),
    workers: Annotated[SweepValues, Parameter(name="--sweep.workers")] = (),
    concurrency: Annotated[SweepValues, Parameter(name="--sweep.concurrency")] = (),
    out: str | None = None,
    overwrite: Overwrite = False,
    flags: RolloutFlags = RolloutSettings(),
) -> None:
    """Benchmark rollouts for each combination of replicas, workers and concurrency.

    Args:
        episodes: The number of episodes per policy replica in each run.
        repeats: The number of runs per combination. The median is reported.
        replicas: The values of policy.replicas to sweep.
        workers: The values of env.workers to sweep.
        concurrency: The values of concurrency to sweep.
        out: A directory or URI for the results: a table, JSON and a plot.
    """
    from rollout.run.directory import check_overwrite, resolve_output_location

    settings, location = load_settings(RolloutSettings, config, flags), out and resolve_output_location(out)
    if location:
        for suffix in ("json", "txt", "png"):
            check_overwrite(location / f"bench.{suffix}", overwrite=overwrite)
    if isinstance(location, Path):
        location.mkdir(parents=True, exist_ok=True)
    with ProgressDisplay("point"):
        from rollout.bench.report import format_results, save_results
        from rollout.bench.sweep import run_sweep

        points = run_sweep(settings, episodes, repeats, replicas, workers, concurrency)
    print(format_results(points))
    if location:
        save_results(points, location)
