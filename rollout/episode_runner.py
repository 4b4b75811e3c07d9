"""The episode loop, shared by collection, evaluation and training."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, ClassVar, cast

from envs.base import Environment, StepResult
from envs.errors import EpisodeError, EpisodeRestartError, RolloutError
from envs.messages import Message, Tool
from envs.rewards.attempt import current_tokens
from envs.support.coroutines import gather_or_cancel
from envs.tasks import Task
from rollout.call_monitor import CallMonitor
from rollout.rendering.renderer import Renderer
from rollout.rewards.group_scorer import GroupScorer
from rollout.sessions import (
    ChatGenerateFunction,
    ChatSession,
    ContextOverflowError,
    TokenGenerateFunction,
    TokenSession,
)
from rollout.types import Episode, Group, GroupSpec, StopReason, Turn, derive_seed

type GenerateFunction = TokenGenerateFunction | ChatGenerateFunction
"""A policy's `generate`: token-based if the runner has a renderer, else chat-based."""

_MAX_EPISODE_RUNS = 5
_GOLD_MARGIN_TOKENS = 4


@dataclass(frozen=True)
class EpisodeRunner:
    make_env: Callable[[Task], Environment]
    renderer: Renderer | None
    """None if the policy is an endpoint, which applies the chat template and the token limits itself."""
    max_tokens: int
    max_context: int
    seed: int
    timeout: float = 3600
    """The timeout of one environment call, in seconds."""
    reset_has_timeout: bool = False
    """Whether `reset` may wait for capacity, and so applies the timeout itself."""
    format_gold_answer: Callable[[Task], str | None] | None = None
    """If set, `max_tokens` is increased for a task whose gold answer would not fit."""
    text_max_tokens: int = 0
    """The minimum of `max_tokens` for a task that takes free text, for which `format_gold_answer` returns None."""
    retry_needs_max_tokens: bool = False
    """Whether an episode ends if its context has fewer than `max_tokens` left for another attempt."""
    max_reserved_tokens: int = 1
    """The limit on how many of `max_tokens` a prompt must leave. A default `max_tokens` may exceed the context."""
    call_monitor: CallMonitor = field(default_factory=CallMonitor)
    """The environment calls that are running in this process."""
    scorer: GroupScorer = field(default_factory=GroupScorer)
    """The reward functions, which are applied when all episodes of a spec have finished."""
    runs_agent: ClassVar[bool] = False

    def get_component(self, label: str) -> "EpisodeRunner":
        """Return the runner of the tasks with `label`. It differs from this one only in a mixture."""
        return self

    @property
    def tokenizer(self) -> Any:
        return self.renderer and self.renderer.tokenizer

    def get_reserved_tokens(self, task: Task) -> int:
        """Return the number of tokens that the prompt of `task` must leave for the first completion."""
        return min(self._get_max_tokens(task), self.max_reserved_tokens)

    async def run_group(
        self,
        spec: GroupSpec,
        generate: GenerateFunction,
        episode_context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Group:
        """Run the episodes of `spec` concurrently, each in an `episode_context()`. A failure cancels the others."""

        async def run_with_retries(index: int) -> Episode:
            with episode_context():
                for _ in range(_MAX_EPISODE_RUNS):
                    try:
                        return await self._run_episode(spec, index, generate)
                    except EpisodeRestartError as error:
                        last_error = str(error)
            message = f"Task {spec.task.task_id}: the environment lost an episode's state {_MAX_EPISODE_RUNS} times"
            raise EpisodeError(f"{message}: {last_error}", retryable=True)

        indices = range(spec.first_index, spec.first_index + spec.size)
        group = Group(spec.id, spec.task, await gather_or_cancel(map(run_with_retries, indices)), spec.first_index)
        turns = (turn for episode in group.episodes for turn in episode.turns)
        if not self.scorer.terms and all(turn.logged_values is None for turn in turns):
            return group
        scoring = self.scorer.score_group(group, self.tokenizer, partial(self._get_max_tokens, spec.task))
        return await self._await_call(scoring, "reward scoring", spec.task)

    async def _run_episode(self, spec: GroupSpec, index: int, generate: GenerateFunction) -> Episode:
        started_at, env, tokenizer = time.time(), self.make_env(spec.task), self.tokenizer
        messages: list[Message] = []
        turns: list[Turn] = []
        try:
            observations = await self._await_call(env.reset(), "reset", spec.task, has_timeout=self.reset_has_timeout)
            session = self._create_session(spec, generate, env.tools)
            while True:
                seed = derive_seed(self.seed, spec.id, index, len(turns))
                completion, turn = await session.generate_turn(observations, seed)
                current_tokens.set(partial(self.scorer.describe_tokens, session.tokens, [turn], tokenizer))
                step = await self._await_call(env.step(completion, turn.truncated), "step", spec.task)
                messages += (*observations, completion)
                turns.append(record_step(turn, step))
                observations = step.messages
                if step.done or spec.is_single_turn:
                    stop_reason = StopReason.MAX_TURNS if step.reached_turn_limit else turn.stop_reason
                    break
        except ContextOverflowError as error:
            if not turns:
                raise EpisodeError(f"Task {spec.task.task_id}: {error}") from None
            stop_reason = StopReason.MAX_CONTEXT
            if (step := await self._await_call(env.truncate_episode(), "final scoring", spec.task)).reward is not None:
                turns[-1] = record_step(turns[-1], step)._replace(valid=turns[-1].valid)
        finally:
            # The shield lets a cancelled episode release its resources.
            await asyncio.shield(self._await_call(env.close(), "close", spec.task))
        # Every tool call has a stored result, even if the result never reached the model.
        messages += [message for message in observations if message.call]
        reward = validate_reward(step.episode_reward)
        return Episode(session.tokens, turns, messages, env.tools, reward, stop_reason, started_at)

    def _create_session(
        self, spec: GroupSpec, generate: GenerateFunction, tools: Sequence[Tool]
    ) -> TokenSession | ChatSession:
        if not self.renderer:
            return ChatSession(cast(ChatGenerateFunction, generate), tools)
        limits = self._get_max_tokens(spec.task), self.max_context
        minimums = self.retry_needs_max_tokens, self.get_reserved_tokens(spec.task)
        return TokenSession(cast(TokenGenerateFunction, generate), tools, self.renderer, *limits, spec, *minimums)

    def _get_max_tokens(self, task: Task) -> int:
        if not (self.renderer and self.format_gold_answer):
            return self.max_tokens
        action = self.format_gold_answer(task)
        required = _count_tokens(self.renderer, action) + _GOLD_MARGIN_TOKENS if action else self.text_max_tokens
        return max(self.max_tokens, required)

    async def _await_call[T](self, call: Awaitable[T], name: str, task: Task, *, has_timeout: bool = False) -> T:
        """Await the environment's `call` for at most `self.timeout` seconds, unless it `has_timeout` itself."""
        key = self.call_monitor.start_call(task.task_id, name, has_timeout)
        try:
            async with asyncio.timeout(None if has_timeout else self.timeout) as deadline:
                return await call
        except TimeoutError:
            if deadline.expired():
                operation = f"the environment's {name} for task {task.task_id}"
                raise RolloutError(f"{operation} did not return within env.timeout ({self.timeout:g} s)") from None
            raise
        finally:
            self.call_monitor.finish_call(key)


def record_step(turn: Turn, step: StepResult) -> Turn:
    """Return `turn` with the environment's response `step`."""
    correct = None if step.correct is None else bool(step.correct)
    reward = validate_reward(step.reward)
    return turn._replace(reward=reward, valid=bool(step.valid), correct=correct, logged_values=step.logged_values)


@lru_cache(maxsize=4096)
def _count_tokens(renderer: Renderer, text: str) -> int:
    return len(renderer.encode(text))


def validate_reward(reward: float | None) -> float | None:
    if reward is not None and not math.isfinite(reward):
        raise ValueError(f"the environment returned a reward of {reward}, but a reward must be finite")
    return None if reward is None else float(reward)
