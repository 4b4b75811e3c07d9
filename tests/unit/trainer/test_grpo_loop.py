"""The training loop and its recovery, with in-process stubs for the rollout service and the learner."""

import queue
import random
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
from sample_episodes import make_tool_episode

from rollout.run.directory import open_run
from rollout.types import Group, StopReason
from rollout.weight_transfer.base import WeightSyncStats
from trainer import recovery
from trainer.advantages import compute_grpo_advantages
from trainer.checkpoint import commit_checkpoint
from trainer.data.rollout_buffer import RolloutBuffer
from trainer.data.task_sampler import TaskSampler
from trainer.evaluation import HeldOutEvaluator
from trainer.journal import Journal
from trainer.learner.worker_group import LearnerUnavailableError
from trainer.loop import GrpoLoop
from trainer.monitors import LogprobDiffMonitor
from trainer.settings import TrainSettings
from trainer.startup import TrainingComponents

TASKS = [replace(task, domain=("easy", "hard")[index % 2]) for index, task in enumerate(tiny.make_tasks(8))]
STEP_COUNT, GROUPS_PER_STEP = 8, 3


class StubService:
    """Finishes each group at once, with two attempts per episode. Every reward of a hard task is 0."""

    def __init__(self):
        self.version, self.lockstep, self.runner = 0, False, SimpleNamespace(tokenizer=None)
        self.dispatcher, self.placement = self, SimpleNamespace(is_disaggregated=False)
        self.groups, self._outcomes = [], queue.SimpleQueue()

    def submit_specs(self, specs):
        for spec in specs:
            rng = random.Random(spec.id)
            self.groups.append(
                Group(spec.id, spec.task, [self._make_episode(spec.task, rng) for _ in range(spec.size)])
            )
            self._outcomes.put([(spec, self.groups[-1])])

    def take_results(self, max_count, timeout):
        try:
            return self._outcomes.get(timeout=0.01)
        except queue.Empty:
            return []

    def read_busy_seconds(self):
        return 0

    def sync_weights(self, source, version):
        self.version = version
        return WeightSyncStats(0, 0)

    def _make_episode(self, task, rng):
        episode, max_reward = make_tool_episode(task), 1 if task.domain == "easy" else 0
        turns = [turn._replace(reward=rng.uniform(0, max_reward), first_version=self.version) for turn in episode.turns]
        return episode._replace(turns=turns)


class StubLearner:
    """Fails in the calls of `train_step` whose numbers are in `failing_calls`."""

    supports_tree_attention = True
    loss_function = SimpleNamespace(skips_zero_advantages=False)

    def __init__(self, run_directory, failing_calls):
        self._run_directory, self._failing_calls = run_directory, failing_calls
        self.call_count = self.restart_count = 0
        self.learning_rates = []

    def train_step(self, samples, token_count, learning_rate):
        self.call_count += 1
        if self.call_count in self._failing_calls:
            raise LearnerUnavailableError("injected failure")
        self.learning_rates.append(learning_rate)
        return {"grad_norm": 1.0, "logprob_gap": 0.0, "learning_rate": learning_rate}

    def save_checkpoint(self, tokenizer, state):
        commit_checkpoint([], state, self._run_directory)

    def restart_after_failure(self, error, failure_count):
        self.restart_count += 1

    def load_checkpoint(self, state):
        del self.learning_rates[state.version :]

    def check_health(self):
        pass


@pytest.fixture(autouse=True)
def skip_weight_verification(monkeypatch):
    monkeypatch.setattr(recovery, "verify_weight_sync", lambda *_: None)


def run_loop(run_directory, estimator=compute_grpo_advantages, failing_calls=(), max_staleness=0, **trainer):
    """Train to the last step, and return the components."""
    options = {
        "groups_per_step": GROUPS_PER_STEP,
        "checkpoint_every": 3,
        "learning_rate": 1,
        "schedule": "linear",
    } | trainer
    settings = TrainSettings(steps=STEP_COUNT, group_size=3, trainer=options)
    with open_run(run_directory, "train", settings, TASKS) as run:
        service, learner, journal = StubService(), StubLearner(run.path, failing_calls), Journal(run, TASKS)
        sampler = TaskSampler(TASKS, settings.seed, journal.state, is_prioritized=True)
        dump, evaluator = SimpleNamespace(write_step=lambda *_: None), HeldOutEvaluator(run, settings, [], 0)
        with closing(RolloutBuffer(service, sampler, settings, journal, max_staleness)) as buffer:
            components = TrainingComponents(
                settings, run.path, service, learner, sampler, buffer, journal, dump, evaluator, lambda _: None
            )
            loop = GrpoLoop(components, estimator, lambda *_: None)
            recovery.run_with_recovery(components, loop.run_steps, loop.replay_step)
    return components


@pytest.mark.parametrize(("busy_seconds", "expected_fraction"), [(0, 1), (3600, 0)])
def test_wait_is_for_environments_while_the_replicas_are_idle(tmp_path, monkeypatch, busy_seconds, expected_fraction):
    monkeypatch.setattr(StubService, "read_busy_seconds", lambda _: busy_seconds)
    fractions = [step["env_wait_seconds"] / step["wait_seconds"] for step in run_loop(tmp_path).journal.read_metrics()]
    assert fractions == [expected_fraction] * STEP_COUNT


def test_estimator_is_called_once_per_comparison_group_and_step(tmp_path):
    calls = []
    groups = run_loop(tmp_path, lambda rewards: calls.append(rewards) or rewards).service.groups
    assert len(groups) == STEP_COUNT * GROUPS_PER_STEP
    assert calls == [[episode.turns[n].reward for episode in group.episodes] for group in groups for n in (0, 1)]


@pytest.mark.parametrize("mask_truncated", [False, True])
def test_batch_of_truncated_completions_updates_weights_unless_masked(mask_truncated, tmp_path, monkeypatch):
    episode = make_tool_episode(TASKS[0])
    turns = [turn._replace(stop_reason=StopReason.MAX_TOKENS) for turn in episode.turns]
    monkeypatch.setitem(globals(), "make_tool_episode", lambda _: episode._replace(turns=turns))
    monkeypatch.setattr(LogprobDiffMonitor, "record_step", lambda *_: 0.0)
    journal = run_loop(tmp_path, mask_truncated=mask_truncated).journal
    assert journal.state.version == (0 if mask_truncated else STEP_COUNT)
    assert any(metrics["trained_episodes"] for metrics in journal.read_metrics()) != mask_truncated


@pytest.mark.parametrize("max_staleness", [0, 1])
@pytest.mark.parametrize(
    "failing_calls", [(3,), (4,), (6,), (6, 8)], ids=["before-checkpoint", "at-checkpoint", "later", "also-in-replay"]
)
def test_task_priorities_after_learner_restart_equal_those_of_uninterrupted_run(failing_calls, max_staleness, tmp_path):
    expected = run_loop(tmp_path / "uninterrupted", max_staleness=max_staleness)
    actual = run_loop(tmp_path / "restarted", failing_calls=failing_calls, max_staleness=max_staleness)
    assert actual.learner.restart_count == len(failing_calls)
    assert actual.learner.learning_rates == [1 - index / STEP_COUNT for index in range(STEP_COUNT)]
    expected_tasks = [group.task for group in expected.service.groups]
    assert sum(task.domain == "hard" for task in expected_tasks) < len(expected_tasks) / 3
    assert [group.task for group in actual.service.groups] == expected_tasks
    priorities_file = f"checkpoints/step-{STEP_COUNT:06d}/focus.json"
    assert (actual.path / priorities_file).read_text() == (expected.path / priorities_file).read_text()
