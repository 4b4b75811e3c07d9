"""The execution of one completion's tool calls. Their results and error messages are model input."""

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from envs.messages import Message, Tool, ToolCall


@dataclass(frozen=True)
class FinalResult:
    """The return value with which a user's tool ends the episode. It is a class so that no data can pose as one."""

    observation: Any = "Done."
    """The tool's result, which is stored but not sent to the model."""
    reward: float | None = None
    """The score of the turn. By default, `correct` as a number if that is set."""
    correct: bool | None = None
    """Whether the task is solved. None means that a reward of at least 1 is a success."""


type ToolHandler = Callable[[ToolCall], Awaitable[str | FinalResult]]


class ToolSession(Protocol):
    """The tools that other processes provide to one episode."""

    @property
    def tools(self) -> Sequence[tuple[Tool, ToolHandler]]: ...

    async def close(self) -> None: ...


type ToolSource = Callable[[], ToolSession]
"""A picklable constructor of sessions. It performs no I/O."""


class ToolError(Exception):
    """A failure that the policy caused. Its message becomes the tool result."""


class InvalidCallError(ToolError):
    """A malformed call, which did not run."""

    @classmethod
    def from_unknown_tool(cls, call: ToolCall, tool_names: Sequence[str]) -> Self:
        cause = f"there is no tool named {call.name!r:.80}" if call.name else "the call could not be read"
        return cls(f"{cause}; the tools are: {', '.join(tool_names)}")


def require_arguments(call: ToolCall) -> dict[str, Any]:
    if (arguments := call.parse_arguments()) is None:
        raise InvalidCallError("the arguments are not one complete JSON object")
    return arguments


async def run_tool_calls(
    calls: Sequence[ToolCall], run_call: Callable[[ToolCall], Awaitable[str]], max_output_bytes: int
) -> tuple[list[Message], bool]:
    """Run `calls` in order. Return a tool message for each, and whether all of them were well formed."""
    messages, is_valid, seen_ids = [], True, set()
    for call in calls:
        try:
            if call.id in seen_ids:
                raise InvalidCallError(f"the call id {call.id!r:.80} is repeated, so this call did not run")
            seen_ids.add(call.id)
            text, is_error = await run_call(call) or "(empty)", False
        except ToolError as error:
            text, is_error = f"Error: {error}", True
            is_valid = is_valid and not isinstance(error, InvalidCallError)
        messages.append(Message("tool", truncate_middle(text, max_output_bytes), call=call, is_error=is_error))
    return messages, is_valid


class EpisodeTools:
    """The tools of one episode: the environment's own, then those of `sources`."""

    def __init__(self, tools: Sequence[tuple[Tool, ToolHandler]] = (), sources: Sequence[ToolSource] = ()) -> None:
        self._sessions = [create_session() for create_session in sources]
        self._handlers: dict[str, ToolHandler] = {}
        self.schemas: list[Tool] = []
        self.final_result: FinalResult | None = None
        """The result of the call that ended the episode."""
        for schema, handler in itertools.chain(tools, *(session.tools for session in self._sessions)):
            name = self._choose_name(schema["function"]["name"])
            self._handlers[name] = handler
            self.schemas.append(schema | {"function": schema["function"] | {"name": name}})

    async def run_call(self, call: ToolCall) -> str:
        """Return the result of `call`. No call runs after a final result, so a completion cannot submit twice."""
        if self.final_result:
            raise ToolError("an earlier call ended the episode, so this call did not run")
        if call.name not in self._handlers:
            raise InvalidCallError.from_unknown_tool(call, list(self._handlers))
        if isinstance(result := await self._handlers[call.name](call), str):
            return result
        self.final_result = result
        return result.observation

    async def close(self) -> None:
        for session in self._sessions:
            await session.close()

    def _choose_name(self, name: str) -> str:
        """Return `name` in the form that model APIs accept, with a numeric suffix if another tool has it."""
        stem = name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64]
        suffixes = (f"_{number}" for number in itertools.count(2))
        while name in self._handlers:
            suffix = next(suffixes)
            name = stem[: 64 - len(suffix)] + suffix
        return name


def truncate_middle(text: str, max_bytes: int) -> str:
    """Return `text` as valid Unicode of at most `max_bytes`. Remove the middle, since errors are usually at the end."""
    data = text.encode(errors="replace")
    if len(data) > max_bytes:
        marker = f"\n[... the middle of {len(data):,} bytes is left out ...]\n".encode()
        half = (max_bytes - len(marker)) // 2
        data = data[:half] + marker + data[-half:]
    return data.decode(errors="ignore")
