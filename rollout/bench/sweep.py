"""Throughput measurements for each combination of replicas, workers and concurrency. Nothing is dumped."""

import itertools
import logging
import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from envs.errors import InputError, RolloutError
from envs.mixture import group_by_label
from envs.tasks import Task
from rollout.cluster.connection import connect_to_ray
from rollout.metrics import RolloutMetrics
from rollout.policy.utilization import UtilizationStats
from rollout.preflight import build_episode_runner
from rollout.service import RolloutService
from rollout.settings import RolloutSettings

Point = dict[str, Any]

log = logging.getLogger(__name__)


def run_sweep(
    settings: RolloutSettings,
    episodes: int,
    repeats: int,
    replicas: Sequence[int | None] = (),
    workers: Sequence[int] = (),
    concurrency: Sequence[int | None] = (),
) -> list[Point]:
    """Return a point per combination. `scaling` is per-replica throughput relative to the first entry of `replicas`."""
    if not any(settings.env.weights.values()):
        raise InputError("env.mixture needs a table with a weight above 0 to benchmark, but every weight is 0.")
    tasks, points = settings.env.load_tasks(), []
    variants = [
        settings.replace_value("policy.replicas", replica_count)
        .replace_value("env.workers", worker_count)
        .replace_value("concurrency", in_flight)
        for worker_count in workers or [settings.env.workers]
        for in_flight in concurrency or [settings.concurrency]
        for replica_count in replicas or [settings.policy.replicas]
    ]
    runner = build_episode_runner(max(variants, key=lambda variant: variant.policy.replicas or 0), tasks)
    with connect_to_ray():
        for index, variant in enumerate(variants):
            with RolloutService(variant, runner=runner) as service:
                points.append(point := _measure_point(service, tasks, episodes, repeats))
            baseline = points[index - index % max(1, len(replicas))]
            speed, baseline_speed = (entry["episodes_per_second"] / entry["replicas"] for entry in (point, baseline))
            point["scaling"] = speed / baseline_speed
            log.info("Point %d of %d: %.1f episodes per second", index + 1, len(variants), point["episodes_per_second"])
    return points


def compute_medians(runs: Sequence[Point]) -> Point:
    """Return the median of each metric over `runs`, or None for a metric that is None in any run."""
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {name: None if None in values else statistics.median(values) for name, values in columns.items()}


def _measure_point(service: RolloutService, tasks: Sequence[Task], episodes: int, repeats: int) -> Point:
    settings, replicas = service.settings, len(service.replicas)
    warmup_count, group_count = (
        max(replicas, settings.env.workers),
        math.ceil(episodes * replicas / settings.group_size),
    )
    task_count = warmup_count + repeats * group_count
    if settings.env.mixture:
        tasks_by_label, weights = group_by_label(tasks), settings.env.weights
        cycles = [itertools.cycle(tasks_by_label[label]) for label in weights]
        tasks = list(map(next, random.Random(settings.seed).choices(cycles, list(weights.values()), k=task_count)))
    elif not settings.env.tasks:  # A repeated prompt would hit the prefix cache, which a real run's prompts do not.
        tasks = settings.env.spec.generate_benchmark_tasks(task_count) or tasks
    task_cycle = itertools.cycle(tasks)
    _measure_run(service, list(itertools.islice(task_cycle, warmup_count)))
    runs = [_measure_run(service, list(itertools.islice(task_cycle, group_count))) for _ in range(repeats)]
    return {
        "backend": service.placement.backend,
        "simulated": service.placement.backend == "scripted",
        "replicas": replicas,
        "workers": settings.env.workers,
        "concurrency": service.concurrency,
        "default_concurrency": settings.concurrency is None,
        "episodes": group_count * settings.group_size,
        "tasks_repeat": len(tasks) < task_count,
        **compute_medians(runs),
        "runs": runs,
    }


def _measure_run(service: RolloutService, tasks: Sequence[Task]) -> Point:
    metrics, latencies = RolloutMetrics(service.settings.env.has_attempts_by_label), []
    start_time, cpu_start_time = time.monotonic(), time.process_time()
    service.submit(tasks)
    for group in service.stream():
        metrics.add_groups([group])
        latencies += [episode.turns[-1].finished_at - episode.started_at for episode in group.episodes]
    seconds, cpu_seconds = time.monotonic() - start_time, time.process_time() - cpu_start_time
    try:
        replica_stats = ray.get([replica.read_utilization.remote() for replica in service.replicas])
    except RayError:
        replica_stats = []
    if not replica_stats:
        raise RolloutError("A policy replica failed during the measurement.")
    total = UtilizationStats(*map(sum, zip(*replica_stats, strict=True)))
    return {
        "episodes_per_second": metrics.episode_count / seconds,
        "tokens_per_second": metrics.sampled_tokens / seconds,
        **{f"p{percentile}_seconds": float(np.percentile(latencies, percentile)) for percentile in (50, 90, 99)},
        "cache_hits": total.cached_tokens / total.prompt_tokens if total.prompt_tokens else None,
        "policy_idle": 1 - total.busy_seconds / (seconds * len(replica_stats)),
        "driver_ms_per_episode": 1000 * cpu_seconds / metrics.episode_count,
    }
