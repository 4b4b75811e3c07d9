"""Separation of a broken agent from bad model output, since both raise errors such as `KeyError`.

Such a crash is scored only if the agent has finished some episode of the run, which shows that it can work.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable

from envs.agent_crashes import is_caused_by_model
from envs.errors import EpisodeError
from rollout.types import Episode, Group, StopReason


class AgentVerifier:
    """The state of each agent, by its label in the mixture. `verify_group` runs on one event loop."""

    def __init__(self) -> None:
        self.verified_labels: set[str] = set()
        """The agents that have finished an episode without an error."""
        self._running_counts: Counter[str] = Counter()
        self._decisions: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def verify_group(self, label: str, running_group: Awaitable[Group]) -> Group:
        """Return the result of `running_group`. If it has a crash that may be a bug, wait for the agent `label`.

        Raise `EpisodeError` if all of that agent's running groups end and it is still not verified.
        """
        decision = self._decisions[label]
        self._running_counts[label] += 1
        try:
            group = await running_group
            if not all(episode.error for episode in group.episodes):
                self.verified_labels.add(label)
        finally:
            self._running_counts[label] -= 1
            if label in self.verified_labels or not self._running_counts[label]:
                self._decisions.pop(label, decision).set()
        if label not in self.verified_labels and (episode := next(filter(_may_be_bug, group.episodes), None)):
            await decision.wait()
            if label not in self.verified_labels:
                raise EpisodeError(
                    f"Task {group.task.task_id}: the agent has finished no episode of this run, so its crash may be a "
                    "bug and is not scored. If the model's output causes it, catch the exception and end normally. "
                    f"{episode.error}",
                    retryable=True,
                )
        return group


def _may_be_bug(episode: Episode) -> bool:
    reached_limit = episode.stop_reason in (StopReason.MAX_TURNS, StopReason.MAX_CONTEXT)
    return not (reached_limit or is_caused_by_model(episode.error or "", is_agent_verified=False))
