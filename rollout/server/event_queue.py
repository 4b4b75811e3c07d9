"""The state of each group, from its submission until its event is acknowledged. It belongs to one event loop."""

import asyncio
import secrets
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, Summary

from rollout.cluster.ray_errors import describe_error
from rollout.server import schemas
from rollout.service import RolloutService
from rollout.types import Group, GroupSpec

MAX_TASK_BYTES, MAX_EVENT_BYTES, PAGE_BYTES = 128 * 2**20, 64 * 2**20, 4 * 2**20
MAX_ACKNOWLEDGED_IDS = 16 * schemas.MAX_GROUPS
"""The number of ids kept for idempotency, since a submission may be retried after its events are acknowledged."""


class SubmittedGroup(NamedTuple):
    spec: GroupSpec
    fingerprint: int
    task_bytes: int


class _EncodedEvent(NamedTuple):
    group_id: str
    json: bytes


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.unfinished_groups = Gauge("rollout_unfinished_groups", "Queued or running groups.", registry=registry)
        self.open_episodes = Gauge("rollout_open_episodes", "Unfinished episodes of remote agents.", registry=registry)
        self.events = Gauge("rollout_events", "Unacknowledged events.", registry=registry)
        self.event_bytes = Gauge("rollout_event_bytes", "Size of the unacknowledged events.", registry=registry)
        self.policy_version = Gauge("rollout_policy_version", "The version of the weights.", registry=registry)
        self._groups = Counter("rollout_groups", "Groups that have ended.", ["status"], registry=registry)
        self._tokens = Counter("rollout_sampled_tokens", "Tokens sampled in finished groups.", registry=registry)
        self._rewards = Summary("rollout_reward", "Rewards of scored episodes.", registry=registry)

    def record_result(self, result: schemas.GroupResult) -> None:
        self._groups.labels(result.status).inc()
        for episode in result.episodes:
            self._tokens.inc(sum(turn.end - turn.start for turn in episode.turns))
            if episode.reward is not None:
                self._rewards.observe(episode.reward)


class GroupEventQueue:
    def __init__(self, service: RolloutService) -> None:
        self._service = service
        self._pending_groups: dict[str, SubmittedGroup] = {}
        """The groups that are submitted and not yet acknowledged, by id."""
        self._acknowledged_fingerprints: OrderedDict[str, int] = OrderedDict()
        self._events: deque[_EncodedEvent] = deque()
        self._acknowledged_count = self._task_bytes = self._event_bytes = 0
        self._instance_id = secrets.token_hex(6)
        self._changed = asyncio.Event()
        self.metrics = metrics = ServerMetrics()
        metrics.unfinished_groups.set_function(lambda: len(self._pending_groups) - len(self._events))
        metrics.events.set_function(lambda: len(self._events))
        metrics.event_bytes.set_function(lambda: self._event_bytes)
        metrics.policy_version.set_function(lambda: service.version)

    @property
    def is_full(self) -> bool:
        return self._event_bytes >= MAX_EVENT_BYTES

    def submit_groups(self, groups: Iterable[SubmittedGroup]) -> None:
        """Queue those of `groups` that were not submitted before, atomically."""
        self.register_groups(new_groups := list(filter(self.is_new, groups)))
        self._service.dispatcher.submit_specs([group.spec for group in new_groups])

    def register_groups(self, new_groups: Sequence[SubmittedGroup]) -> None:
        """Add all of `new_groups` to the pending groups, or none if that would exceed a limit."""
        size, pending_count = sum(group.task_bytes for group in new_groups), len(self._pending_groups)
        if size > MAX_TASK_BYTES:
            raise HTTPException(413, f"The tasks of one submission exceed {MAX_TASK_BYTES:,} bytes, got {size:,}.")
        if pending_count + len(new_groups) > schemas.MAX_GROUPS or self._task_bytes + size > MAX_TASK_BYTES:
            message = f"The queue is full, with {pending_count} groups. Read their events, or retry later."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._pending_groups.update((group.spec.id, group) for group in new_groups)
        self._task_bytes += size

    def publish_outcome(self, spec: GroupSpec, outcome: Group | Exception | None) -> None:
        """Queue the event of the pending group `spec`. An `outcome` of None means that it was cancelled."""
        self._append_event(self._encode_event(spec, outcome))

    def cancel_groups(self, ids: Iterable[str]) -> list[str]:
        cancelled_ids = sorted(self._service.cancel(ids))
        for group_id in cancelled_ids:
            self.publish_outcome(self._pending_groups[group_id].spec, None)
        return cancelled_ids

    async def read_page(self, cursor: str | None, timeout: float) -> bytes:
        """Acknowledge the events up to `cursor`, wait up to `timeout` for more, and return an `EventPage` as JSON."""
        self._acknowledge_events(cursor)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._pending_groups and not self._events:
                    await self._wait_for_change()
        self._acknowledge_events(cursor)  # Rejects `cursor` if another reader advanced past it during the wait.
        page, size = [], 0
        for sequence_number, event in enumerate(self._events, self._acknowledged_count + 1):
            page.append(b'{"cursor":"%b-%d",%b' % (self._instance_id.encode(), sequence_number, event.json[1:]))
            if (size := size + len(event.json)) >= PAGE_BYTES:
                break
        return b'{"events":[%b],"remaining":%d}' % (b",".join(page), len(self._pending_groups) - len(page))

    async def collect_results(self) -> None:
        """Turn results into events, up to `MAX_EVENT_BYTES`. Untaken groups hold their slots, which pauses sampling."""
        while True:
            while self.is_full:
                await self._wait_for_change()
            for event in await asyncio.to_thread(self._take_events):
                self._append_event(event)

    def _take_events(self) -> list[_EncodedEvent]:
        return [self._encode_event(*result) for result in self._service.dispatcher.take_results(1, timeout=0.2)]

    def _encode_event(self, spec: GroupSpec, outcome: Group | Exception | None) -> _EncodedEvent:
        result = schemas.GroupResult(id=spec.id, task_id=spec.task.task_id, status="cancelled")
        try:
            if isinstance(outcome, Group):
                result.status, result.episodes = "finished", list(map(schemas.Episode.from_episode, outcome.episodes))
            elif outcome:
                result.status, result.error = "failed", describe_error(outcome).encode(errors="replace").decode()
            json = result.model_dump_json().encode()
        except ValueError as error:  # An environment's text may be invalid Unicode.
            return self._encode_event(spec, error)
        self.metrics.record_result(result)
        return _EncodedEvent(spec.id, json)

    def _append_event(self, event: _EncodedEvent) -> None:
        self._events.append(event)
        self._event_bytes += len(event.json)
        self._changed.set()

    def is_new(self, group: SubmittedGroup) -> bool:
        pending = self._pending_groups.get(group.spec.id)
        fingerprint = pending.fingerprint if pending else self._acknowledged_fingerprints.get(group.spec.id)
        if fingerprint not in (None, group.fingerprint):
            difference = "a different task or group_size, or different limits"
            raise HTTPException(409, f"The id {group.spec.id!r} was submitted with {difference}.")
        return fingerprint is None

    def _acknowledge_events(self, cursor: str | None) -> None:
        if cursor is None:
            return
        instance_id, _, digits = cursor.partition("-")
        if instance_id != self._instance_id:
            raise HTTPException(410, f"Cursor {cursor} is from another server process, whose groups no longer exist.")
        if (sequence_number := int(digits)) < self._acknowledged_count:
            raise HTTPException(410, f"Cursor {cursor} has expired: a later cursor acknowledged the events after it.")
        if sequence_number > self._acknowledged_count + len(self._events):
            raise HTTPException(422, f"Cursor {cursor} is beyond the last event.")
        while self._acknowledged_count < sequence_number:
            event = self._events.popleft()
            group = self._pending_groups.pop(event.group_id)
            self._acknowledged_count += 1
            self._event_bytes -= len(event.json)
            self._task_bytes -= group.task_bytes
            self._acknowledged_fingerprints[event.group_id] = group.fingerprint
            if len(self._acknowledged_fingerprints) > MAX_ACKNOWLEDGED_IDS:
                self._acknowledged_fingerprints.popitem(last=False)
            self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
