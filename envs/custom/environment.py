"""The adapter from the user's environment class to the `Environment` protocol."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from envs.base import StepResult
from envs.errors import RolloutError
from envs.function_tools import FunctionTool, validate_score
from envs.messages import Message, Tool
from envs.rewards.custom_grader import is_number
from envs.settings import EnvSettings
from envs.support.plugins import Plugin, call_plugin_function, convert_to_text
from envs.tasks import Task
from envs.tools import EpisodeTools, ToolHandler, ToolSource, run_tool_calls
from envs.turns import RewardAccumulator, build_initial_messages

_PENDING_CLOSE_TASKS: set[asyncio.Task[None]] = set()

log = logging.getLogger(__name__)


def load_environment_class(reference: str) -> Plugin:
    plugin = Plugin("env.name", reference)
    if not all(callable(getattr(plugin.value, method, None)) for method in ("reset", "step")):
        raise plugin.create_error("an environment must be a class with the methods reset() and step(reply)")
    plugin.require_signature("task", 1)
    return plugin


class CustomEnvironment:
    """An instance of the user's class on a dedicated thread, so that it may block and hold thread-bound objects."""

    def __init__(self, task: Task, plugin: Plugin, settings: EnvSettings, sources: Sequence[ToolSource] = ()) -> None:
        self._task, self._plugin, self._settings, self._sources = task, plugin, settings, sources
        self._rewards, self._executor = RewardAccumulator(settings), ThreadPoolExecutor(1, "episode")
        self._instance: Any = None
        self._has_cancelled_call = False
        self._tools = EpisodeTools()

    @property
    def tools(self) -> Sequence[Tool]:
        return self._tools.schemas

    async def reset(self) -> Sequence[Message]:
        await self._call_plugin(self._create_instance)
        observation = await self._call_plugin(self._instance.reset)
        self._tools = EpisodeTools(await self._call_plugin(self._read_tools), self._sources)
        if (system_prompt := self._settings.system_prompt) is None:
            system_prompt = getattr(self._instance, "system_prompt", "")
        return build_initial_messages(self._task, system_prompt, _format_observation(observation))

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        if calls := completion.tool_calls:
            messages, is_valid = await run_tool_calls(calls, self._tools.run_call, self._settings.limits.output_bytes)
            if final := self._tools.final_result:
                result = self._rewards.record_turn([final.reward], messages, is_done=True, is_valid=is_valid)
                return replace(result, correct=final.correct)
            return self._rewards.record_turn([], messages, is_done=False, is_valid=is_valid)
        options = {"truncated": truncated} if _has_truncated_parameter(self._plugin.value) else {}
        name = f"{self._plugin.name}.step"
        match await self._call_plugin(lambda: self._instance.step(completion.content, **options)):
            case (observation, reward, done, *rest) if len(rest) <= 1 and (reward is None or is_number(reward)):
                reward, correct = validate_score(name, reward, rest[0] if rest else None)
                messages = [Message("user", _format_observation(observation))]
                result = self._rewards.record_turn([reward], messages, is_done=bool(done), is_valid=True)
                return replace(result, correct=correct)
            case other:
                expected = "(observation, reward, done) or (observation, reward, done, correct)"
                raise RolloutError(f"{name} must return {expected}, got {other!r:.80}")

    async def truncate_episode(self) -> StepResult:
        return self._rewards.truncate_episode()

    async def close(self) -> None:
        """Close the instance. After a cancelled call, which may block the thread forever, do not wait for that."""
        close_task = asyncio.create_task(self._close_instance())
        _PENDING_CLOSE_TASKS.add(close_task)
        close_task.add_done_callback(_PENDING_CLOSE_TASKS.discard)
        await self._tools.close()
        if not self._has_cancelled_call:
            await close_task

    async def _close_instance(self) -> None:
        try:
            await self._call_plugin(lambda: getattr(self._instance, "close", lambda: None)())
        except RolloutError as error:
            log.warning("%s.close failed: %s", self._plugin.name, error)
        finally:
            self._executor.shutdown(wait=False)

    def _create_instance(self) -> None:
        """Assign the instance on its thread, so that it is closed even if the episode is cancelled during creation."""
        self._instance = self._plugin.value(self._task)

    def _read_tools(self) -> list[tuple[Tool, ToolHandler]]:
        functions = {function.__name__: function for function in getattr(self._instance, "tools", ())}
        tools = [FunctionTool(name, function) for name, function in functions.items()]
        return [(tool.schema, functools.partial(tool.run_call, run_function=self._run_on_thread)) for tool in tools]

    async def _call_plugin(self, function: Callable[[], Any]) -> Any:
        return await self._plugin.await_result(self._run_on_thread(function))

    async def _run_on_thread(self, function: Callable[[], Any]) -> Any:
        try:
            return await call_plugin_function(function, self._executor)
        except asyncio.CancelledError:
            self._has_cancelled_call = True
            raise


@functools.cache
def _has_truncated_parameter(environment_class: Any) -> bool:
    return "truncated" in inspect.signature(environment_class.step).parameters


def _format_observation(observation: Any) -> str:
    return "" if observation is None else convert_to_text(observation)
