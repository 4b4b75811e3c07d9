"""An episode that the user's agent runs. Its answer is graded, or its workspace is checked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from envs.base import Environment, ProxyAccess, StepResult
from envs.messages import Message
from envs.sandbox.checker import run_check
from envs.sandbox.sandbox import Sandbox
from envs.sandbox.task import parse_setup
from envs.sandbox.workspace import COMMAND_THREADS, Workspace
from envs.tasks import Task


class Agent(Protocol):
    needs_workspace: bool

    async def run(self, messages: Sequence[Message], access: ProxyAccess, workspace: Workspace) -> str:
        """Return the answer to `messages`. Raise `AgentCrashError` if the agent ends without one."""


class AgentEpisode:
    """The `AgentEnvironment` of one task. Without a check, `grading` scores the answer as its only completion."""

    tools = ()

    def __init__(self, task: Task, agent: Agent, sandbox: Sandbox, grading: Environment, system_prompt: str) -> None:
        self._agent, self._grading = agent, grading
        self._messages = task.build_prompt_messages(system_prompt)
        self._setup = parse_setup(task)
        self._workspace = Workspace(sandbox, self._setup.files)

    async def reset(self) -> Sequence[Message]:
        await self._grading.reset()
        return self._messages

    async def run_agent(self, access: ProxyAccess) -> str:
        if self._agent.needs_workspace:
            await self._workspace.run_job(self._workspace.create_root)
        return await self._agent.run(self._messages, access, self._workspace)

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        if check := self._setup.check:
            job = partial(run_check, check, self._workspace, self._setup.files, format_prompt(self._messages))
            score = (await self._workspace.run_job(job, COMMAND_THREADS)).score
            return StepResult(score, score, done=True)
        return replace(await self._grading.step(completion, truncated), done=True, messages=())

    async def truncate_episode(self) -> StepResult:
        return await self.step(Message("assistant", ""), truncated=True)

    async def close(self) -> None:
        if self._agent.needs_workspace:
            await self._workspace.close()
        await self._grading.close()


def format_prompt(messages: Sequence[Message]) -> str:
    """Return `messages` as one text. Their roles are labelled only if they are a conversation."""
    is_conversation = sum(message.role != "system" for message in messages) > 1
    return "\n\n".join(f"{message.role}: " * is_conversation + message.content for message in messages)
