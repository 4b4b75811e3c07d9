"""The built-in and custom tools of a run, and the dispatch of tool calls."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Sequence
from typing import Any

from envs.coding.tools import COMMAND_TOOLS, FILE_TOOLS
from envs.errors import InputError
from envs.function_tools import FunctionTool
from envs.messages import Tool, ToolCall
from envs.sandbox.workspace import COMMAND_THREADS, FILE_THREADS, Workspace
from envs.support.plugins import Plugin
from envs.tasks import Task
from envs.tools import FinalResult, ToolError, ToolHandler

_BUILTIN_FUNCTIONS: dict[str, Any] = {tool.__name__: tool for tool in (*FILE_TOOLS, *COMMAND_TOOLS)}
BUILTIN_TOOLS = tuple(_BUILTIN_FUNCTIONS)


class ToolRegistry:
    def __init__(self, names: Sequence[str | Plugin]) -> None:
        """Load the tools in `names`: built-in names, `file.py:function` or `module:function`."""
        self._tools = [Plugin("env.tools", name) if isinstance(name, str) and ":" in name else name for name in names]
        self._functions: dict[str, FunctionTool] = {}
        for tool in self._tools:
            name = tool if isinstance(tool, str) else tool.name
            if name in self._functions:
                raise InputError(f"env.tools: two tools are named {name}; tool names must be unique")
            self._functions[name] = _load_builtin_tool(tool) if isinstance(tool, str) else _load_custom_tool(tool)
        self.schemas: list[Tool] = [function.schema for function in self._functions.values()]
        self.can_score = any(function.returns_final_result for function in self._functions.values())
        """Whether a tool declares that it returns a `FinalResult`, so that a task needs no check to be scored."""
        self.reads_task = any(
            self._functions[tool.name].bound_parameter_count for tool in self._tools if isinstance(tool, Plugin)
        )
        """Whether a custom tool receives the task."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ToolRegistry, (self._tools,)

    def bind_tools(self, task: Task, workspace: Workspace) -> list[tuple[Tool, ToolHandler]]:
        """Return the schema and the handler of each tool, for an episode of `task` in `workspace`."""
        return [(schema, functools.partial(self._run_call, task, workspace)) for schema in self.schemas]

    async def _run_call(self, task: Task, workspace: Workspace, call: ToolCall) -> str | FinalResult:
        tool = self._functions[call.name]
        if call.name in self._tools:
            job = functools.partial(tool.function, workspace, **tool.validate_arguments(call))
            return await workspace.run_job(job, COMMAND_THREADS if tool.function in COMMAND_TOOLS else FILE_THREADS)
        try:
            async with asyncio.timeout(timeout := workspace.sandbox.limits.seconds):
                return await tool.run_call(call, *[task] * tool.bound_parameter_count)
        except TimeoutError:
            raise ToolError(f"the tool ran for more than {timeout:g} s") from None


def _load_builtin_tool(name: str) -> FunctionTool:
    if name not in _BUILTIN_FUNCTIONS:
        raise InputError(
            f"env.tools: {name!r} is not one of {', '.join(BUILTIN_TOOLS)}, "
            "nor of the form file.py:function or module:function"
        )
    return FunctionTool(name, _BUILTIN_FUNCTIONS[name], bound_parameter_count=1)


def _load_custom_tool(plugin: Plugin) -> FunctionTool:
    if not inspect.isroutine(inspect.unwrap(plugin.value)):
        raise plugin.create_error(f"{plugin.name} is not a function")
    try:
        first_parameter = next(iter(inspect.signature(plugin.value).parameters), None)
        takes_task = first_parameter == "task" and typing.get_type_hints(plugin.value).get("task", Task) is Task
        return FunctionTool(plugin.name, plugin.value, bound_parameter_count=int(takes_task))
    except Exception as error:
        raise plugin.create_error(plugin.describe_error(error)) from None
