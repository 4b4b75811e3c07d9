"""Batched requests from one process to an actor: groups to env workers, and turns to policy replicas.

A call carries the requests that became ready together, and returns as soon as any request of that client has a
response. So there are few calls, and a fast response never waits for a slow one.
"""

import asyncio
import itertools
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from envs.errors import CostLimitError, EpisodeError, InputError
from rollout.cluster.ray_errors import describe_error

KeyedMessages = list[tuple[int, Any]]
"""Requests or responses, each with its key. A response that is an exception is raised to the requester."""


class RemoteError(RuntimeError):
    """The actor failed on a request. Only the message is sent, since not every exception can be pickled."""


class ActorUnavailableError(RemoteError):
    """The actor has died or is unresponsive."""


class ReplicaError(Exception):
    """An env worker's report that its policy replica has raised, has died or is unresponsive."""


class _CancelRequest:
    """A message that cancels the request with the same key."""


@dataclass
class _Mailbox:
    responses: KeyedMessages = field(default_factory=list)
    running: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    ready: asyncio.Event = field(default_factory=asyncio.Event)

    def discard_request(self, key: int, _: object) -> None:
        """Remove the cancelled request `key`, and wake a call that may be waiting only for it."""
        self.running.pop(key, None)
        self.ready.set()


class BatchedRpcServer:
    def __init__(self, handler: Callable[[Any], Awaitable[Any]], heartbeat_seconds: float | None = None) -> None:
        """Serve requests with `handler`. A call returns empty after `heartbeat_seconds`, as a liveness signal."""
        self._handler, self._heartbeat_seconds = handler, heartbeat_seconds
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)

    def set_heartbeat(self, seconds: float | None) -> None:
        """Change `heartbeat_seconds`. The waiting calls return at once, so that it applies to every client."""
        self._heartbeat_seconds = seconds
        for mailbox in self._mailboxes.values():
            mailbox.ready.set()

    async def exchange_messages(self, client_id: str, requests: KeyedMessages) -> KeyedMessages:
        mailbox = self._mailboxes[client_id]
        for key, request in requests:
            if not isinstance(request, _CancelRequest):
                mailbox.running[key] = asyncio.create_task(self._handle_request(mailbox, key, request))
            elif task := mailbox.running.get(key):
                task.add_done_callback(partial(mailbox.discard_request, key))
                task.cancel()
        if mailbox.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(mailbox.ready.wait(), self._heartbeat_seconds)
        mailbox.ready.clear()
        responses, mailbox.responses = mailbox.responses, []
        return responses

    async def _handle_request(self, mailbox: _Mailbox, key: int, request: Any) -> None:
        try:
            response = await self._handler(request)
        except (InputError, EpisodeError, CostLimitError, ReplicaError) as error:  # Not failures of this actor.
            response = error
        except Exception as error:
            response = RemoteError(str(error) if isinstance(error, RemoteError) else describe_error(error))
        del mailbox.running[key]
        mailbox.responses.append((key, response))
        mailbox.ready.set()


class BatchedRpcClient:
    def __init__(self, rpc: Callable[[str, KeyedMessages], Awaitable[KeyedMessages]], timeout: float | None = None):
        """Send requests through `rpc`. `timeout` limits each call in seconds; a request may span many calls."""
        self._rpc, self._timeout = rpc, timeout
        self._client_id = uuid.uuid4().hex
        self._keys = itertools.count()
        self._unsent: KeyedMessages = []
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self._calls: set[asyncio.Task[None]] = set()

    async def send_request(self, request: Any) -> Any:
        key = next(self._keys)
        future = self._pending[key] = asyncio.get_running_loop().create_future()
        self._enqueue_message(key, request)
        try:
            return await future
        except asyncio.CancelledError:
            self._enqueue_message(key, _CancelRequest())
            raise
        finally:
            del self._pending[key]

    def _enqueue_message(self, key: int, message: Any) -> None:
        if not self._unsent:
            self._start_call()
        self._unsent.append((key, message))

    def _start_call(self) -> None:
        call = asyncio.create_task(self._run_call())
        self._calls.add(call)
        call.add_done_callback(self._poll_if_pending)

    def _poll_if_pending(self, call: asyncio.Task[None]) -> None:
        self._calls.discard(call)
        if not (call.cancelled() or self._calls or all(future.done() for future in self._pending.values())):
            self._start_call()

    async def _run_call(self) -> None:
        requests, self._unsent = self._unsent, []
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                responses = await self._rpc(self._client_id, requests)
        except Exception as error:
            expired = deadline.expired()
            cause = f"it was unresponsive for env.timeout ({self._timeout:g} s)" if expired else describe_error(error)
            # The failed call may have carried the response to any pending request.
            responses = [(key, ActorUnavailableError(cause)) for key in self._pending]
        for key, response in responses:
            future = self._pending.get(key)
            if future is None or future.done():
                continue
            if isinstance(response, Exception):
                future.set_exception(response)
            else:
                future.set_result(response)
