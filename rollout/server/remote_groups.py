"""The groups whose agents run elsewhere, from opening until their event is queued. They belong to one event loop.

The sessions are in the server's process, so they do not depend on any env worker.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from fastapi import HTTPException

from envs.errors import EpisodeError
from envs.tasks import Task
from rollout.proxy.handlers import generate_api_key
from rollout.proxy.runner import AgentEpisodeRunner
from rollout.proxy.session import ProxySession
from rollout.server import schemas
from rollout.server.event_queue import GroupEventQueue, SubmittedGroup
from rollout.service import RolloutService
from rollout.types import Episode, Group, GroupSpec, derive_seed

MAX_OPEN_EPISODES = 4096
"""The limit on the total size of the open groups. A finished episode stays in memory until its group ends."""
MAX_FINISHED_EPISODES = 65_536
"""The number of episodes of finished groups for which a retried finish is recognized."""


@dataclass
class _OpenGroup:
    spec: GroupSpec
    api_keys: list[str]
    expiry_timer: asyncio.TimerHandle
    started_at: float = field(default_factory=time.time)
    episodes: dict[int, Episode] = field(default_factory=dict)
    """The finished episodes by index."""
    fingerprints: dict[int, int] = field(default_factory=dict)
    """The hash of the request that finished each of `episodes`."""


class RemoteGroups:
    def __init__(self, service: RolloutService, queue: GroupEventQueue) -> None:
        self._service, self._queue, self._runner = service, queue, _build_agent_runner(service)
        self.sessions: dict[str, ProxySession] = {}
        """The sessions of the unfinished episodes, by API key."""
        self._groups: dict[str, _OpenGroup] = {}
        self._episode_count = 0
        self._finished_fingerprints: OrderedDict[tuple[str, int], int] = OrderedDict()
        queue.metrics.open_episodes.set_function(lambda: len(self.sessions))

    def open_group(self, request: schemas.OpenRequest) -> list[str]:
        """Open the group of `request`, unless this is a retry, and return the API key of each episode."""
        settings = self._service.settings
        spec = GroupSpec(request.id, Task(task_id=request.id, prompt=""), request.group_size or settings.group_size)
        max_turns, timeout = request.max_turns or settings.env.max_turns, request.timeout or settings.env.timeout
        submitted_group = SubmittedGroup(spec, derive_seed(spec.size, max_turns, timeout), task_bytes=0)
        if not self._queue.is_new(submitted_group):
            return self._get_group(spec.id).api_keys
        if self._episode_count + spec.size > MAX_OPEN_EPISODES or self._queue.is_full:
            message = f"The server is full, with {self._episode_count} episodes in open groups."
            raise HTTPException(429, f"{message} Finish them, read the events, or retry later.", {"Retry-After": "1"})
        self._queue.register_groups([submitted_group])
        error = EpisodeError(f"The group was not finished within its timeout ({timeout:g} s).")
        timer = asyncio.get_running_loop().call_later(timeout, self._end_group, spec.id, error)
        group = self._groups[spec.id] = _OpenGroup(spec, [generate_api_key() for _ in range(spec.size)], timer)
        self._episode_count += spec.size
        runner, generate = replace(self._runner, max_turns=max_turns), self._service.create_generate_function(spec)
        for index, api_key in enumerate(group.api_keys):
            session = self.sessions[api_key] = runner.create_proxy_session(spec, index, generate)
            session.failure.add_done_callback(lambda failure: self._end_group(spec.id, failure.result()))
        return group.api_keys

    def finish_episode(self, request: schemas.FinishRequest) -> None:
        """Record the reward of `request`, unless this is a retry. A group ends with its last episode."""
        group_id, index, fingerprint = request.group_id, request.index, derive_seed(request.reward, request.answer)
        group, name = self._groups.get(group_id), f"Episode {index} of group {group_id!r}"
        previous = group.fingerprints.get(index) if group else self._finished_fingerprints.get((group_id, index))
        if previous == fingerprint:
            return
        if previous is not None:
            raise HTTPException(409, f"{name} was finished with a different reward or answer.")
        group = self._get_group(group_id)
        if index >= group.spec.size:
            raise HTTPException(422, f"index must be below the group's size ({group.spec.size}), got {index}.")
        session = self.sessions[group.api_keys[index]]
        if session.failure.done():  # Its callback, which ends the group, has not run yet.
            raise HTTPException(410, f"{name} has failed. The group's event has the cause.")
        if not session.tree.calls:
            detail = f" The last error response was: {session.last_error}" if session.last_error else ""
            raise HTTPException(409, f"{name} has no completed model call. Run its agent, or cancel the group.{detail}")
        self.sessions.pop(group.api_keys[index]).close()
        episode = session.build_episode(session.tree.find_final_call(request.answer), request.reward, group.started_at)
        episode.turns[-1] = episode.turns[-1]._replace(reward=request.reward)
        group.episodes[index], group.fingerprints[index] = episode, fingerprint
        if len(group.episodes) == group.spec.size:
            self._finished_fingerprints.update(((group_id, key), value) for key, value in group.fingerprints.items())
            while len(self._finished_fingerprints) > MAX_FINISHED_EPISODES:
                self._finished_fingerprints.popitem(last=False)
            episodes = [group.episodes[key] for key in range(group.spec.size)]
            self._end_group(group_id, Group(group_id, group.spec.task, episodes))

    def cancel_groups(self, ids: Iterable[str]) -> list[str]:
        """Cancel the open groups among `ids`, and return their ids."""
        cancelled_ids = sorted(self._groups.keys() & ids)
        for group_id in cancelled_ids:
            self._end_group(group_id, None)
        return cancelled_ids

    def _get_group(self, group_id: str) -> _OpenGroup:
        if group_id not in self._groups:
            reason = "it has finished, failed, expired or been cancelled, or this server process never opened it"
            raise HTTPException(410, f"Group {group_id!r} is not open: {reason}.")
        return self._groups[group_id]

    def _end_group(self, group_id: str, outcome: Group | Exception | None) -> None:
        """Revoke the keys of `group_id` and queue the event of `outcome`, unless the group has already ended."""
        if not (group := self._groups.pop(group_id, None)):
            return
        group.expiry_timer.cancel()
        self._episode_count -= group.spec.size
        for api_key in group.api_keys:
            if session := self.sessions.pop(api_key, None):
                session.close()
        self._queue.publish_outcome(group.spec, outcome)


def _build_agent_runner(service: RolloutService) -> AgentEpisodeRunner:
    """Return a runner with the token limit for free text, since an environment's default may fit only one action."""
    runner, settings = service.runner, service.settings
    components = map(runner.get_component, settings.env.components)
    max_tokens = max(max(component.max_tokens, component.text_max_tokens) for component in components)
    return AgentEpisodeRunner(
        runner.make_env, runner.renderer, max_tokens, runner.max_context, runner.seed, model=settings.policy.model
    )
