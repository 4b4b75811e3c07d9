"""Warnings about agents that failed and were scored, since a bug in an agent can look like bad model output."""

import logging

from rollout.types import Group

log = logging.getLogger(__name__)


class CrashReporter:
    def __init__(self) -> None:
        self._episode_count = self._crash_count = 0
        self._next_reported_count = 1

    def report_crashes(self, group: Group) -> None:
        """Count the scored failures of `group`, and log the run's 1st, 10th, 100th and so on."""
        self._episode_count += len(group.episodes)
        for error in [episode.error for episode in group.episodes if episode.error]:
            self._crash_count += 1
            if self._crash_count == self._next_reported_count:
                self._next_reported_count *= 10
                log.warning(
                    "The agent has failed in %d of %d episodes, which were scored as the model's fault. Check that the "
                    "cause is not a bug in the agent; metadata.error of each row has it. Task %s: %s",
                    *(self._crash_count, self._episode_count, group.task.task_id, error),
                )
