"""A synchronous driver that runs a coding episode one tool call at a time."""

import asyncio
import json
from contextlib import contextmanager
from pathlib import Path

from envs.coding.environment import CodingEnvironment
from envs.coding.tool_registry import BUILTIN_TOOLS, ToolRegistry
from envs.messages import Message, ToolCall
from envs.sandbox.sandbox import Sandbox
from envs.sandbox.task import prepare_task
from envs.settings import LimitSettings
from envs.tasks import Task

HELPERS_DIRECTORY = Path(__file__).parent
"""The working directory in which a subprocess can import this module."""
BUILTIN_REGISTRY = ToolRegistry(BUILTIN_TOOLS)


def make_environment(files=None, check=None, tool_registry=BUILTIN_REGISTRY, kind="bubblewrap", limits=None, **options):
    task = prepare_task(Task(task_id="task", prompt="Do it.", extra={"files": files, "check": check}))
    return CodingEnvironment(
        task, tool_registry, Sandbox(kind, LimitSettings(**limits or {})), **{"max_turns": 10_000, **options}
    )


def make_tool_completion(name, /, **arguments):
    return Message("assistant", "", tool_calls=(ToolCall("call", name, json.dumps(arguments)),))


class Agent:
    def __init__(self, environment):
        self.environment = environment
        self.prompt_messages = asyncio.run(environment.reset())

    def step(self, completion):
        return asyncio.run(self.environment.step(completion))

    def end_attempt(self):
        return self.step(Message("assistant", "Done."))

    def call_tool(self, name, /, **arguments):
        (result,) = self.step(make_tool_completion(name, **arguments)).messages
        return result

    def expect_result(self, name, /, **arguments):
        result = self.call_tool(name, **arguments)
        assert not result.is_error, result.content
        return result.content

    def expect_error(self, name, /, **arguments):
        result = self.call_tool(name, **arguments)
        assert result.is_error, result.content
        return result.content

    def run_shell(self, command):
        return self.expect_result("run_command", command=command)

    def expect_shell_error(self, command):
        return self.expect_error("run_command", command=command)


@contextmanager
def start_episode(*arguments, **options):
    environment = make_environment(*arguments, **options)
    try:
        yield Agent(environment)
    finally:
        asyncio.run(environment.close())
