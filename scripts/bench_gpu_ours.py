"""Our sides of `bench_gpu.py`: the training loop, with its journal and dump, on one set of actors for all workloads."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import replace

from bench_gpu_report import OURS_STALENESS, Measurement, Report, Step, compute_durations
from bench_gpu_workloads import FixedLengthRunner, RandomRewardEnvironment, Workload, select_workloads
from bench_options import LEARNING_RATE, Options

from envs.tasks import write_tasks
from rollout.preflight import build_episode_runner
from trainer import startup
from trainer.advantages import compute_grpo_advantages
from trainer.data.rollout_buffer import RolloutBuffer
from trainer.data.task_sampler import TaskSampler
from trainer.loop import GrpoLoop, Metrics
from trainer.settings import TrainSettings
from trainer.startup import TrainingComponents
from trainer.state import TrainState
from trainer.weight_verification import verify_weight_sync

_METRIC_NAMES = "wait_seconds", "learn_seconds", "sync_seconds", "sampled_tokens"


class LastStepFinished(Exception):
    """Ends the training loop before it saves its final checkpoint."""


def build_settings(options: Options, workload: Workload, max_staleness: int, last_step: int = 1) -> TrainSettings:
    trainer = {"groups_per_step": workload.group_count, "max_staleness": max_staleness}
    return TrainSettings.model_validate(
        {
            "steps": last_step,
            "group_size": workload.group_size,
            "env": {"tasks": options.directory / "tasks.jsonl"},
            "policy": {"model": str(options.model), "lora_rank": options.lora_rank},
            "sampling": {"max_tokens": workload.max_tokens, "temperature": 1},
            "trainer": trainer | {"learning_rate": LEARNING_RATE, "checkpoint_every": 10**6},
        }
    )


def measure_side(options: Options, side: str, workload: Workload, components: TrainingComponents) -> Measurement:
    """Continue the run with steps of `workload`. The last step with carry-over submits no groups, and is not timed."""
    service, journal, max_staleness = components.service, components.journal, OURS_STALENESS[side]
    last_step = journal.state.step + options.warmup_steps + options.steps + max_staleness
    settings = build_settings(options, workload, max_staleness, last_step)
    history: list[tuple[float, Metrics]] = []

    def record_step(step: int, _: int, metrics: Metrics) -> None:
        history.append((time.monotonic(), metrics))
        print(f"{workload.name}: {side}:", {name: round(value, 3) for name, value in metrics.items()}, flush=True)
        if metrics["trained_episodes"] != workload.episode_count:
            raise RuntimeError(f"trained_episodes is {metrics['trained_episodes']}, expected {workload.episode_count}.")
        if step == last_step:
            raise LastStepFinished

    # With prioritized sampling a step could contain a task twice, and so compute less than TRL's.
    sampler = TaskSampler(workload.build_tasks(), settings.seed, TrainState(), is_prioritized=False)
    with closing(RolloutBuffer(service, sampler, settings, journal, max_staleness)) as buffer:
        components = replace(components, settings=settings, task_sampler=sampler, buffer=buffer)
        with suppress(LastStepFinished):
            GrpoLoop(components, compute_grpo_advantages, record_step).run_steps()

    end_times, all_metrics = zip(*history[options.warmup_steps - 1 :][: options.steps + 1], strict=True)
    steps = [
        Step(seconds, *(metrics[name] for name in _METRIC_NAMES))
        for seconds, metrics in zip(compute_durations(end_times), all_metrics[1:], strict=True)
    ]
    configuration = f"{service.placement.backend} backend, trainer.max_staleness {max_staleness}"
    return Measurement(side, workload.name, steps, (end_times[0], end_times[-1]), configuration)


def run_worker(options: Options, report: Report) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in ("rollout.service", "rollout.weight_transfer", "trainer.shared_gpu"):  # They log each phase's duration.
        logging.getLogger(name).setLevel(logging.DEBUG)
    workloads, sides = select_workloads(options), [side for side in OURS_STALENESS if side in options.sides]
    longest = max(workloads, key=lambda workload: workload.max_tokens)
    settings = build_settings(options, longest, OURS_STALENESS[sides[-1]])
    runner = FixedLengthRunner(**vars(replace(build_episode_runner(settings), make_env=RandomRewardEnvironment)))
    startup.build_episode_runner = lambda *_, **__: runner  # No setting selects a runner.
    write_tasks([task for workload in workloads for task in workload.build_tasks()], options.directory / "tasks.jsonl")
    with startup.start_training(settings, options.directory / "ours") as components:
        assert components is not None
        components.buffer.close()  # Each measurement has its own.
        components.learner.load_checkpoint(components.journal.state)
        verify_weight_sync(components.service, components.learner, components.journal.state.version)
        for side in sides:
            for workload in workloads:
                report(measure_side(options, side, workload, components))
