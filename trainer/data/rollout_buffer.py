"""The groups of each step, sampled ahead of the learner by at most `trainer.max_staleness` policy versions."""

import queue
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from envs.errors import EpisodeError
from envs.tasks import Task
from rollout.cluster.dispatcher import GroupOutcome
from rollout.service import RolloutService
from rollout.types import Group, GroupSpec
from rollout.weight_transfer.base import WeightMismatchError
from trainer.data.mixture_sampler import MixtureSampler
from trainer.data.task_sampler import TaskSampler
from trainer.journal import Journal, format_group_id, parse_group_id
from trainer.settings import TrainSettings
from trainer.state import TaskPosition


@dataclass
class RolloutBatch:
    specs: list[GroupSpec]
    task_positions: tuple[TaskPosition, ...]
    finished_groups: dict[str, Group] = field(default_factory=dict)
    errors: dict[str, EpisodeError] = field(default_factory=dict)
    """The errors of the failed groups. Both dictionaries are keyed by group id."""
    staleness: int = 0

    @property
    def groups(self) -> list[Group]:
        """The finished groups, in the order of `specs`."""
        return [self.finished_groups[spec.id] for spec in self.specs if spec.id in self.finished_groups]


class RolloutBuffer:
    """Prefetches the batches of the next `max_staleness` steps.

    The tasks of a step are fixed on submission, so no slow group is skipped and a resumed run repeats none.
    """

    def __init__(
        self,
        service: RolloutService,
        sampler: TaskSampler | MixtureSampler,
        settings: TrainSettings,
        journal: Journal,
        max_staleness: int,
    ) -> None:
        self._service, self._sampler, self._settings, self._journal = service, sampler, settings, journal
        self._max_staleness, self._stateless_labels = max_staleness, settings.env.stateless_attempt_labels
        self._batches: dict[int, RolloutBatch] = {}
        self._journaled_outcomes: queue.SimpleQueue[list[GroupOutcome] | Exception] = queue.SimpleQueue()
        self._is_closed = False
        self._journal_thread = threading.Thread(target=self._write_finished_groups, daemon=True)
        self._journal_thread.start()

    def get_batch(
        self, on_idle: Callable[[], object], on_progress: Callable[[list[Group]], object] = lambda _: None
    ) -> RolloutBatch:
        """Wait for the batch of the first uncommitted step, calling `on_idle` every second, and return it.

        While the batch is incomplete, `on_progress` receives all of its groups that have finished so far.
        This also submits the next `max_staleness` steps, so the replicas must have the latest weights.
        """
        step = self._journal.state.step + 1
        self._batches.pop(step - 1, None)
        for lookahead in range(min(self._max_staleness, self._settings.steps - step) + 1):
            if step + lookahead not in self._batches:
                self._batches[step + lookahead] = self._submit_step(step + lookahead, self._max_staleness - lookahead)
        batch = self._batches[step]
        while len(batch.finished_groups) + len(batch.errors) < len(batch.specs):
            if self._journaled_outcomes.empty():
                on_progress(batch.groups)
            try:
                self._add_outcomes(self._journaled_outcomes.get(timeout=1))
            except queue.Empty:
                on_idle()
        batch.staleness = _compute_staleness(batch.groups, self._service.version)
        if batch.staleness > self._max_staleness:
            raise WeightMismatchError(
                f"A weight update was dropped: episodes are {batch.staleness} version(s) old, "
                f"but trainer.max_staleness is {self._max_staleness}."
            )
        return batch

    def get_positions_after(self, step: int) -> tuple[TaskPosition, ...]:
        """Return the positions of the tasks that are submitted for steps after `step`."""
        batches = (batch for batch_step, batch in self._batches.items() if batch_step > step)
        return tuple(position for batch in batches for position in batch.task_positions)

    def close(self) -> None:
        self._is_closed = True
        self._journal_thread.join()

    def _submit_step(self, step: int, max_staleness: int) -> RolloutBatch:
        """Submit the groups of `step`, except those in the journal that are at most `max_staleness` versions old."""
        positions, tasks = zip(*self._sampler.sample_tasks(self._settings.trainer.groups_per_step), strict=True)
        specs = [self._build_spec(format_group_id(step, slot), task) for slot, task in enumerate(tasks)]
        stored_groups = self._journal.read_groups(step)
        has_same_tasks = all(group.task == tasks[parse_group_id(group.id)[1]] for group in stored_groups)
        is_stale = _compute_staleness(stored_groups, self._service.version) > max_staleness
        # In lockstep, a partial batch is resampled in full: floating-point results depend on batch composition.
        is_partial = self._service.lockstep and len(stored_groups) < len(specs)
        if is_partial or is_stale or not has_same_tasks:
            self._journal.discard_groups(step)
            stored_groups = []
        batch = RolloutBatch(specs, positions, {group.id: group for group in stored_groups})
        self._service.dispatcher.submit_specs([spec for spec in specs if spec.id not in batch.finished_groups])
        return batch

    def _build_spec(self, group_id: str, task: Task) -> GroupSpec:
        is_single_turn = self._settings.trainer.retry == "never" and task.label in self._stateless_labels
        return GroupSpec(group_id, task, self._settings.group_size, is_single_turn=is_single_turn)

    def _add_outcomes(self, outcomes: list[GroupOutcome] | Exception) -> None:
        if isinstance(outcomes, Exception):
            raise outcomes
        for spec, outcome in outcomes:
            batch = self._batches[parse_group_id(spec.id)[0]]
            if isinstance(outcome, Group):
                batch.finished_groups[spec.id] = outcome
            elif isinstance(outcome, EpisodeError):
                batch.errors[spec.id] = outcome
            else:
                raise outcome

    def _write_finished_groups(self) -> None:
        """Write groups to the journal as they finish. This runs on its own thread, also while the learner works."""
        try:
            while not self._is_closed:
                if outcomes := self._service.dispatcher.take_results(sys.maxsize, timeout=0.2):
                    self._journal.write_groups([outcome for _, outcome in outcomes if isinstance(outcome, Group)])
                    self._journaled_outcomes.put(outcomes)
        except Exception as error:
            self._journaled_outcomes.put(error)


def _compute_staleness(groups: Sequence[Group], version: int) -> int:
    return max((version - episode.oldest_version for group in groups for episode in group.episodes), default=0)
