"""The dump of a training run: a shard for each committed step, and a record of each failed group."""

import logging
from collections.abc import Mapping, Sequence

from envs.errors import EpisodeError
from rollout.dump.failures import FailureLog
from rollout.dump.writer import DumpWriter
from rollout.run.directory import Run
from rollout.service import RolloutService
from rollout.types import Group, GroupSpec

log = logging.getLogger(__name__)


class StepDump:
    def __init__(self, run: Run, groups_per_step: int, finished_steps: int, service: RolloutService) -> None:
        """Open the dump of `run`, and roll back the shards of steps after `finished_steps`."""
        episode_count = finished_steps * groups_per_step * run.settings.group_size
        self._writer = DumpWriter(run, episode_count, service.runner.tokenizer, kept_shards=finished_steps)
        self._writer.backend = service.placement.backend
        service.dispatcher.agent_verifier.verified_labels.update(self._writer.totals.verified_labels)
        self._failures = FailureLog(run, self._writer.is_stored)
        self._failures.write_records()

    def write_step(
        self, step: int, specs: Sequence[GroupSpec], groups: Sequence[Group], errors: Mapping[str, EpisodeError]
    ) -> None:
        """Store the `groups` and `errors` of the `specs` of `step`. Raise after too many consecutive failures."""
        group_numbers = {spec.id: number for number, spec in enumerate(specs, (step - 1) * len(specs))}
        for spec in specs:
            if error := errors.get(spec.id):
                log.warning("Training continues without a failed group: %s", error)
                for index in range(spec.size):
                    self._failures.record_failure(group_numbers[spec.id] * spec.size + index, spec.task.task_id, error)
        for group in groups:
            self._writer.add_group(group, group_numbers[group.id])
            self._failures.record_success(group_numbers[group.id] * len(group.episodes))
        self._failures.write_records()
        self._failures.check_failure_streak()
        self._writer.commit_shard(step - 1)
