"""The episode loop of an environment whose agent makes the model calls."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast

from envs.base import AgentEnvironment
from envs.errors import AgentCrashError, EpisodeError
from envs.messages import Message
from envs.rewards.attempt import current_tokens
from envs.tasks import Task
from rollout.episode_runner import EpisodeRunner, GenerateFunction, record_step, validate_reward
from rollout.proxy.samplers import EndpointSampler, TokenSampler
from rollout.proxy.server import serve_session
from rollout.proxy.session import ProxySession
from rollout.sessions import ChatGenerateFunction, TokenGenerateFunction, describe_context_overflow
from rollout.types import NO_TOKENS, Episode, GroupSpec, StopReason, Turn, derive_seed

_MAX_QUOTED_CHARACTERS = 2000


@dataclass(frozen=True)
class AgentEpisodeRunner(EpisodeRunner):
    runs_agent: ClassVar[bool] = True
    max_turns: int = 30
    """The limit on the model calls of one episode."""
    model: str = "policy"
    """The name that `/v1/models` lists."""

    def create_proxy_session(self, spec: GroupSpec, index: int, generate: GenerateFunction) -> ProxySession:
        """Return the session of episode `index` of `spec`, for `serve_session`."""
        sampler = (
            TokenSampler(cast(TokenGenerateFunction, generate), self.renderer, self.max_tokens, self.max_context, spec)
            if self.renderer
            else EndpointSampler(cast(ChatGenerateFunction, generate))
        )
        return ProxySession(sampler, partial(derive_seed, self.seed, spec.id, index), self.max_turns, self.model)

    async def _run_episode(self, spec: GroupSpec, index: int, generate: GenerateFunction, _: object = None) -> Episode:
        started_at, task = time.time(), spec.task
        env, session = cast(AgentEnvironment, self.make_env(task)), self.create_proxy_session(spec, index, generate)
        try:
            await self._await_call(env.reset(), "reset", task, has_timeout=self.reset_has_timeout)
            answer, error = await self._run_agent(env, session, task)
            final_call = session.tree.find_final_call(answer)
            turns = [call.turn for call in session.tree.calls]
            self._check_first_turn(turns[0], task)
            current_tokens.set(partial(self.scorer.describe_tokens, NO_TOKENS, turns, None))
            is_truncated = bool(error) or (final_call.turn.truncated and not final_call.reached_client_limit)
            if error:
                step = await self._await_call(env.truncate_episode(), "final scoring", task)
            else:
                step = await self._await_call(env.step(Message("assistant", answer), is_truncated), "step", task)
        finally:
            # The shield lets a cancelled episode release its resources.
            await asyncio.shield(self._await_call(env.close(), "close", task))
        episode = session.build_episode(final_call, validate_reward(step.episode_reward), started_at)
        last_turn = episode.turns[-1]
        is_valid = last_turn.valid and bool(step.valid) and not error
        episode.turns[-1] = record_step(last_turn, step)._replace(valid=is_valid)
        return episode._replace(reply=answer, error=error, is_reply_truncated=is_truncated)

    def _check_first_turn(self, turn: Turn, task: Task) -> None:
        """Raise `EpisodeError` if `turn` was truncated because the agent's own prompt left it too few tokens."""
        reserved_tokens = self.get_reserved_tokens(task)
        if (
            self.renderer
            and turn.stop_reason is StopReason.MAX_CONTEXT
            and turn.start + reserved_tokens > self.max_context
        ):
            reason = describe_context_overflow(turn.start, self.max_context, reserved_tokens)
            raise EpisodeError(f"Task {task.task_id}: in the agent's first call, {reason}.")

    async def _run_agent(self, env: AgentEnvironment, session: ProxySession, task: Task) -> tuple[str, str | None]:
        """Return the agent's answer and None, or an empty answer and its error if the policy caused it to fail."""
        async with serve_session(session) as access:
            # `run_agent` applies `env.timeout` itself, so that its error has the agent's output.
            agent = asyncio.create_task(env.run_agent(access))
            futures: list[asyncio.Future[Any]] = [agent, session.failure, session.retries_exhausted]
            key = self.call_monitor.start_call(task.task_id, "agent", queues=True, model_calls=session)
            try:
                await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.call_monitor.finish_call(key)
                session.close()
                agent.cancel()
                await asyncio.gather(agent, return_exceptions=True)
        if session.failure.done():
            raise session.failure.result()
        detail = f" The proxy's last error response was: {session.last_error}" if session.last_error else ""
        try:
            if session.retries_exhausted.done():
                raise EpisodeError("The agent was stopped, because it kept repeating a rejected call.")
            answer = agent.result()
        except EpisodeError as error:
            message = f"{error}\n{detail.lstrip()}".rstrip()
            # An agent that reads an error response as a reply raises the same exceptions as for bad model output.
            is_model_fault = isinstance(error, AgentCrashError) and error.is_model_fault and not session.is_rejected
            if session.tree.calls and (session.policy_stop_reason or is_model_fault):
                return "", message.encode(errors="replace").decode()
            raise EpisodeError(message, error.retryable) from None
        if not session.tree.calls:
            hint = " It must use the base URL and the API key that it is given."
            output = f" Its output ends with: {answer[-_MAX_QUOTED_CHARACTERS:]}" if answer else ""
            raise EpisodeError(f"Task {task.task_id}: the agent completed no model call.{detail or hint}{output}")
        return answer, None
