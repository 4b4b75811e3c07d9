"""The proxy's state for one episode: its calls, retries and limits. It does not depend on HTTP or an environment."""

import asyncio
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from envs.messages import Message
from rollout.proxy.message_list import IncrementalDecoder
from rollout.proxy.protocol import Api, ApiError, JsonObject, ModelRequest, Reply
from rollout.proxy.samplers import EndpointSampler, TokenSampler
from rollout.proxy.tree import Call, CallTree, Match, list_path
from rollout.types import Episode, StopReason

_MAX_REJECTIONS = 32
"""The number of rejected calls past `max_turns`, or of one request for a full context, that stops an agent."""

type PendingCall = asyncio.Task[Reply | ApiError]


class ProxySession:
    def __init__(
        self, sampler: TokenSampler | EndpointSampler, derive_seed: Callable[[int], int], max_turns: int, model: str
    ) -> None:
        """Serve at most `max_turns` calls from `sampler`. `derive_seed` maps a call's index to its seed."""
        self._sampler, self._derive_seed, self._max_turns, self.model = sampler, derive_seed, max_turns, model
        self.tree = CallTree()
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """The result is the infrastructure error that ended this session. The episode must then fail with it."""
        self.policy_stop_reason: StopReason | None = None
        """Set by an error response that the policy caused, until a later call succeeds."""
        self.last_error: ApiError | None = None
        """The last error response, for the message of a failed episode."""
        self.retries_exhausted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the agent has kept repeating a call that can never succeed."""
        self.last_reply_time = time.monotonic()
        self._recovered_error: ApiError | None = None
        self._rejection_counts: Counter[Hashable] = Counter()
        self._is_closed = False
        self._started_count = self._rejected_count = self._policy_error_count = 0
        self._running: set[PendingCall] = set()
        self._latest_calls: dict[Hashable, PendingCall] = {}
        self._undelivered_calls: defaultdict[Hashable, list[PendingCall]] = defaultdict(list)
        self._calls_by_reply_id: dict[str, tuple[Call, int]] = {}
        self._decoders: defaultdict[Api, IncrementalDecoder] = defaultdict(IncrementalDecoder)

    @property
    def is_waiting(self) -> bool:
        return bool(self._running)

    @property
    def is_rejected(self) -> bool:
        """Whether no call has succeeded since the last error response."""
        return self.last_error is not self._recovered_error

    def decode_request(self, api: Api, body: JsonObject) -> ModelRequest:
        """Return the request in `body`. Raise `ValueError` if it is invalid or unsupported."""
        request = api.decode_request(body, self._decoders[api], self._find_history)
        if not request.messages:
            raise ValueError("the conversation must have at least one message, got none")
        request.constraints.validate(request.tools)
        return request

    def submit_request(self, request: ModelRequest, request_key: Hashable, *, is_retry: bool) -> PendingCall:
        """Return the call that answers `request`. Requests with equal bodies have equal values of `request_key`.

        It is an earlier call if that one's client disconnected, or if the client marked `request` with `is_retry`.
        """
        if undelivered := self._undelivered_calls.get(request_key):
            return undelivered.pop(0)
        if not (is_retry and request_key in self._latest_calls):
            self._latest_calls[request_key] = task = asyncio.create_task(self._run_call(request, request_key))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        return self._latest_calls[request_key]

    def mark_undelivered(self, request_key: Hashable, call: PendingCall) -> None:
        """Record that the client of `call` disconnected. The call continues, and answers the next equal request."""
        if call not in self._undelivered_calls[request_key]:
            self._undelivered_calls[request_key].append(call)

    def mark_delivered(self, request_key: Hashable, call: PendingCall) -> None:
        if call in (undelivered := self._undelivered_calls.get(request_key, [])):
            undelivered.remove(call)

    def count_tokens(self, request: ModelRequest) -> int:
        match, messages, _ = self._prepare_messages(request)
        return self._sampler.count_tokens(match.parent, messages, request)

    def record_failure(self, error: Exception) -> None:
        """Close this session because of the infrastructure `error`, which the agent is never shown."""
        if not self.failure.done():
            self.failure.set_result(error)
        self.close()

    def close(self) -> None:
        """Cancel the running calls and all later ones."""
        self._is_closed = True
        for task in self._running:
            task.cancel()

    def build_episode(self, final_call: Call, reward: float | None, started_at: float) -> Episode:
        """Return the recorded episode. Its main branch is that of `final_call`."""
        (main, *branches), turns = self.tree.build_branches(final_call)
        stop_reason = self.policy_stop_reason or final_call.turn.stop_reason
        return Episode(main.tokens, turns, main.messages, main.tools, reward, stop_reason, started_at, tuple(branches))

    async def _run_call(self, request: ModelRequest, request_key: Hashable) -> Reply | ApiError:
        if self._is_closed:
            raise asyncio.CancelledError
        try:
            return await self._sample_call(request)
        except ApiError as error:
            if error.stop_reason:
                self._policy_error_count += 1
                if self.policy_stop_reason is not StopReason.MAX_TURNS:
                    self.policy_stop_reason = error.stop_reason
            if error.stop_reason in (StopReason.MAX_TURNS, StopReason.MAX_CONTEXT):
                self._count_rejection(request_key if error.stop_reason is StopReason.MAX_CONTEXT else None)
            return error.with_traceback(None)
        except Exception as error:
            self.record_failure(error)
            raise asyncio.CancelledError from None

    def _count_rejection(self, request_key: Hashable) -> None:
        self._rejection_counts[request_key] += 1
        if self._rejection_counts[request_key] >= _MAX_REJECTIONS and not self.retries_exhausted.done():
            self.retries_exhausted.set_result(None)

    async def _sample_call(self, request: ModelRequest) -> Reply:
        if self._started_count - self._rejected_count >= self._max_turns:
            message = f"This episode has reached env.max_turns ({self._max_turns} model calls)."
            raise ApiError(message, "max_turns_exceeded", stop_reason=StopReason.MAX_TURNS)
        match, messages, instruction = self._prepare_messages(request)
        seed, policy_error_count = self._derive_seed(self._started_count), self._policy_error_count
        self._started_count += 1
        try:
            sample = await self._sampler.sample_reply(match.parent, messages, request, seed)
        except ApiError:
            self._rejected_count += 1
            raise
        violation = None if sample.turn.truncated else request.constraints.find_violation(sample.message)
        call = Call(
            match.parent,
            match.parent.tools if match.parent else request.tools,
            [*match.new_messages, sample.message],
            [*messages, sample.message],
            instruction,
            sample.turn._replace(valid=False) if violation else sample.turn,
            sample.tokens,
            sample.endpoint_state,
            reached_client_limit=sample.turn.end - sample.turn.start == request.max_tokens,
        )
        self.last_reply_time, self._recovered_error = time.monotonic(), self.last_error
        self.tree.add_call(match, call)
        if violation:
            raise ApiError(f"The reply was rejected: {violation}.", "invalid_reply", stop_reason=StopReason.DONE)
        if policy_error_count == self._policy_error_count:  # The agent has recovered from every such error.
            self.policy_stop_reason = None
        reply_id = uuid.uuid4().hex
        self._calls_by_reply_id[reply_id] = call, request.instruction_count
        return Reply(reply_id, sample.message, call.turn, sample.stop_sequence)

    def _prepare_messages(self, request: ModelRequest) -> tuple[Match, list[Message], str]:
        """Return the match of `request`, the messages to add to its context, and its instruction, which they state."""
        match = self.tree.match_request(request.messages, request.tools)
        messages, instruction = list(match.new_messages), request.constraints.format_instruction(request.tools)
        if instruction and not (match.parent and match.parent.instruction == instruction):
            # Some templates reject consecutive user messages.
            prefix = f"{messages.pop().content}\n\n" if messages and messages[-1].role == "user" else ""
            messages.append(Message("user", prefix + instruction))
        return match, messages, instruction

    def _find_history(self, reply_id: str) -> list[Message] | None:
        """Return the conversation that ends with the reply `reply_id`, or None if this episode has no such reply."""
        if reply_id not in self._calls_by_reply_id:
            return None
        last_call, instruction_count = self._calls_by_reply_id[reply_id]
        return [message for call in list_path(last_call) for message in call.client_messages][instruction_count:]
