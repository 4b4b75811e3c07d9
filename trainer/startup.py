"""Opening a training run, and starting its rollout service and learner."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from envs.support.storage import Location, PathOrUri
from rollout.cluster.connection import connect_to_ray
from rollout.cluster.placement import place_actors
from rollout.cluster.shared_policy_pool import SharedPolicyPool
from rollout.cost_tracker import track_judge_cost
from rollout.dump.repair import repair_traces
from rollout.episode_runner import EpisodeRunner
from rollout.evaluation.overlap import TRAINING_DIGESTS_KEY
from rollout.preflight import Purpose, build_episode_runner
from rollout.run.directory import Run, open_run
from rollout.run.resume import TEACHER_KEY, restore_stored_defaults
from rollout.service import RolloutService, get_default_concurrency
from trainer.data.mixture_sampler import MixtureSampler
from trainer.data.partition import RunTasks, load_run_tasks
from trainer.data.rollout_buffer import RolloutBuffer
from trainer.data.task_sampler import TaskSampler
from trainer.defaults import resolve_training_defaults
from trainer.evaluation import HeldOutEvaluator
from trainer.journal import Journal
from trainer.learner.worker_group import LearnerGroup
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainSettings
from trainer.shared_gpu import SharedGpu, measure_memory_plan, release_learner_memory
from trainer.step_dump import StepDump
from trainer.teacher.base import Teacher
from trainer.teacher.local import LocalTeacher
from trainer.teacher.opening import open_teacher
from trainer.trackers import LogFunction, open_trackers, prefix_eval_metrics, require_trackers

_DISAGGREGATED_MAX_STALENESS, _ALTERNATING_MAX_STALENESS = 2, 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingComponents:
    settings: TrainSettings
    path: Location
    """The run's directory."""
    service: RolloutService
    learner: LearnerGroup
    task_sampler: TaskSampler | MixtureSampler
    buffer: RolloutBuffer
    journal: Journal
    dump: StepDump
    evaluator: HeldOutEvaluator
    log_metrics: LogFunction
    shared_gpu: SharedGpu | None = None
    """Set if sampling and the learner alternate on one GPU."""
    teacher: Teacher | None = None


@contextmanager
def start_training(
    settings: TrainSettings, out: PathOrUri, run_tasks: RunTasks | None = None
) -> Iterator[TrainingComponents | None]:
    """Yield the running components of the run in `out`, or None, with no actor started, if that run is finished."""
    settings.check_trainable()
    require_trackers(settings.trackers)
    tasks, (training_tasks, held_out_tasks, digests), source = run_tasks or load_run_tasks(settings, out)
    settings = resolve_training_defaults(restore_stored_defaults(settings, out), out, training_tasks)
    purpose: Purpose = "training" if settings.trainer.uses_reward else "distillation"
    runner = build_episode_runner(settings, [*training_tasks, *held_out_tasks], purpose=purpose, source=source)
    teacher = open_teacher(settings, runner, out)
    extra_keys = {TRAINING_DIGESTS_KEY: sorted(digests), TEACHER_KEY: teacher and teacher.identity}
    with open_run(out, "train", settings, tasks, extra_keys) as run, ExitStack() as stack:
        journal = Journal(run, tasks)
        if step := journal.state.step:
            log.info("%d of %d steps are already finished", step, settings.steps)
        evaluator = HeldOutEvaluator(run, settings, held_out_tasks, step)
        history = [*journal.read_metrics(), *map(prefix_eval_metrics, evaluator.records)] if settings.trackers else []
        log_metrics = stack.enter_context(open_trackers(settings.trackers, run, history))
        if journal.saved_state.step >= max(settings.steps, step) and not evaluator.is_due(step):
            repair_traces(run)
            yield None
            return
        service, learner, max_staleness, shared_gpu = stack.enter_context(start_actors(settings, runner, run, teacher))
        stack.enter_context(track_judge_cost(run, service))
        create_sampler = partial(MixtureSampler, settings.env.weights) if settings.env.mixture else TaskSampler
        # A teacher gives a gradient on every task, also where the rewards have no variance.
        is_prioritized = settings.trainer.focus and not teacher
        sampler = create_sampler(training_tasks, settings.seed, journal.state, is_prioritized=is_prioritized)
        buffer = stack.enter_context(closing(RolloutBuffer(service, sampler, settings, journal, max_staleness)))
        dump = StepDump(run, settings.trainer.groups_per_step, step, service)
        parts = service, learner, sampler, buffer, journal, dump, evaluator, log_metrics, shared_gpu, teacher
        yield TrainingComponents(settings, run.path, *parts)


@contextmanager
def start_actors(
    settings: TrainSettings, runner: EpisodeRunner, run: Run, teacher: Teacher | None
) -> Iterator[tuple[RolloutService, LearnerGroup, int, SharedGpu | None]]:
    """Yield the rollout service, the learner, `trainer.max_staleness` or its default, and the GPU that they share."""
    with connect_to_ray(), ExitStack() as stack:
        max_staleness = settings.trainer.max_staleness
        placement = place_actors(settings.policy, settings.trainer.ranks, overlap=bool(max_staleness))
        if max_staleness is None:
            max_staleness = _ALTERNATING_MAX_STALENESS if placement.is_alternating else 0
            max_staleness = _DISAGGREGATED_MAX_STALENESS if placement.is_disaggregated else max_staleness
        batch_size = settings.trainer.groups_per_step * settings.group_size
        concurrency = max(get_default_concurrency(settings, placement), (max_staleness + 1) * batch_size)
        rollout_settings = settings.model_copy(update={"concurrency": settings.concurrency or concurrency})
        is_single_engine = placement.backend == "embedded" and placement.replicas == settings.env.workers == 1
        # Behind the request barrier, an episode that waits for a server or the user's code would block all others.
        is_deterministic = all(env.spec.is_deterministic for env in settings.env.components.values())
        lockstep = is_single_engine and not max_staleness and is_deterministic

        def start_learner() -> LearnerGroup:
            loss_function = GrpoLoss(settings.trainer)
            return stack.enter_context(closing(LearnerGroup(placement, settings, run, loss_function)))

        learner = start_learner() if placement.learner_first or placement.is_alternating else None
        options: dict[str, Any] = {"runner": runner, "placement": placement, "lockstep": lockstep}
        plan = None
        if learner and placement.is_alternating:
            load_teacher = teacher.load_on_rank if isinstance(teacher, LocalTeacher) else None
            plan = measure_memory_plan(learner, settings.policy, placement.replicas, load_teacher)
            policy = settings.policy.model_copy(update={"vllm": plan.engine_arguments | settings.policy.vllm})
            rollout_settings = rollout_settings.model_copy(update={"policy": policy})
            release_memory = partial(release_learner_memory, learner)
            options["create_policy_pool"] = partial(SharedPolicyPool, release_learner_memory=release_memory)
        service = stack.enter_context(RolloutService(rollout_settings, **options))
        learner = learner or start_learner()
        yield service, learner, max_staleness, plan and SharedGpu(service, learner, plan)
