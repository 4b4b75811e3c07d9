"""A coding episode: turns of tool calls, and a check after each completion without a tool call."""

import functools
from collections.abc import Sequence

from envs.base import StepResult
from envs.coding.tool_registry import ToolRegistry
from envs.messages import Message, Tool
from envs.sandbox.checker import run_check
from envs.sandbox.sandbox import Sandbox
from envs.sandbox.task import parse_setup
from envs.sandbox.workspace import COMMAND_THREADS, Workspace
from envs.tasks import Task
from envs.tools import EpisodeTools, ToolSource, run_tool_calls

_ROLE_PROMPT = (
    "You are a coding agent. Do the task in your workspace with the tools; paths are relative to the workspace."
)
SYSTEM_PROMPT = f"{_ROLE_PROMPT} When you have finished, reply without calling a tool."


def get_system_prompt(tool_registry: ToolRegistry) -> str:
    """Return the default system prompt. If a tool can end the episode, its description says how to finish."""
    return _ROLE_PROMPT if tool_registry.can_score else SYSTEM_PROMPT


class CodingEnvironment:
    """An episode that ends at a score of 1, a final tool result, or the last attempt or turn. The best score counts."""

    def __init__(
        self,
        task: Task,
        tool_registry: ToolRegistry,
        sandbox: Sandbox,
        attempts: int = 3,
        max_turns: int = 30,
        system_prompt: str | None = None,
        sources: Sequence[ToolSource] = (),
    ) -> None:
        setup = parse_setup(task)
        if system_prompt is None:
            system_prompt = get_system_prompt(tool_registry)
        self._prompt_messages = task.build_prompt_messages(system_prompt)
        self._check = setup.check
        self._starting_files = setup.files
        self._workspace = Workspace(sandbox, setup.files)
        self._tools = EpisodeTools(tool_registry.bind_tools(task, self._workspace), sources)
        self._remaining_attempts = attempts
        self._remaining_turns = max_turns
        self._scores: list[float] = []
        self._default_score = 0.0 if setup.check or tool_registry.can_score else None
        self._is_done = self._has_unscored_changes = False

    @property
    def tools(self) -> Sequence[Tool]:
        return self._tools.schemas

    @property
    def _best_score(self) -> float | None:
        return max(self._scores, default=self._default_score)

    async def reset(self) -> Sequence[Message]:
        await self._workspace.run_job(self._workspace.create_root)
        return self._prompt_messages

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        if self._is_done:
            raise RuntimeError("step() was called after the episode ended")
        self._remaining_turns -= 1
        max_output_bytes = self._workspace.sandbox.limits.output_bytes
        messages, valid = await run_tool_calls(completion.tool_calls, self._tools.run_call, max_output_bytes)
        if final := self._tools.final_result:
            self._is_done = True
            if (score := final.reward) is None:
                score, _ = await self._score_workspace()
            else:
                self._scores.append(score)
            return StepResult(score, self._best_score, True, valid, messages, correct=final.correct)
        self._has_unscored_changes = bool(completion.tool_calls and self._remaining_turns)
        if self._has_unscored_changes:
            return StepResult(reward=None, episode_reward=self._best_score, done=False, valid=valid, messages=messages)

        score, feedback = await self._score_workspace()
        self._remaining_attempts -= 1
        is_finished = not completion.tool_calls and (not self._check or score == 1 or not self._remaining_attempts)
        self._is_done = is_finished or not self._remaining_turns
        if not self._is_done:
            messages.append(Message("user", f"{feedback} Fix your work, then reply without calling a tool."))
        at_turn_limit = self._is_done and not is_finished
        return StepResult(score, self._best_score, self._is_done, valid, messages, reached_turn_limit=at_turn_limit)

    async def truncate_episode(self) -> StepResult:
        score = (await self._score_workspace())[0] if self._has_unscored_changes else None
        return StepResult(score, self._best_score, done=True)

    async def close(self) -> None:
        try:
            await self._tools.close()
        finally:
            await self._workspace.close()

    async def _score_workspace(self) -> tuple[float | None, str]:
        if not self._check:
            return self._default_score, ""
        prompt = "\n".join(message.content for message in self._prompt_messages)
        job = functools.partial(run_check, self._check, self._workspace, self._starting_files, prompt)
        result = await self._workspace.run_job(job, COMMAND_THREADS)
        self._scores.append(result.score)
        return result
