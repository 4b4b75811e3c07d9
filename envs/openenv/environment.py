"""An episode on an OpenEnv server."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from envs.base import StepResult
from envs.errors import EpisodeError, EpisodeRestartError, RolloutError
from envs.messages import Message, Tool, ToolCall
from envs.openenv import formatting
from envs.openenv.attribution import find_server_error, is_invalid_action
from envs.openenv.client import Connection, MessageRejectedError, ObservationResponse, UnserializableRejectionError
from envs.openenv.connection_pool import ConnectionPool
from envs.settings import EnvSettings
from envs.support.json_io import parse_json
from envs.tasks import Task
from envs.tools import InvalidCallError, ToolError, require_arguments, run_tool_calls, truncate_middle
from envs.turns import RewardAccumulator, build_initial_messages

LIST_TOOLS_ACTION = {"type": "list_tools"}
NONDETERMINISTIC_RESET_HINT = (
    "The episodes of a group must share their problem, so the server must select it by `seed`, `task_id`, or `split` "
    "and `index`. With a group size of 1 this is not checked."
)


class ServerInfo(NamedTuple):
    system_prompt: str
    has_tools: bool
    """Whether actions are tool calls."""
    observation_fields: frozenset[str]
    """The fields that the observation schema has and the action schema lacks."""


@dataclass
class OpenEnvConfig:
    """The settings and state that the episodes of one process share."""

    pool: ConnectionPool
    server_info: ServerInfo
    settings: EnvSettings
    checks_determinism: bool
    reset_hashes: dict[int, int] = field(default_factory=dict)
    """The hash of the first observation, by the hash of the reset arguments."""


class OpenEnv:
    def __init__(self, task: Task, config: OpenEnvConfig) -> None:
        self._task, self._config, self._rewards = task, config, RewardAccumulator(config.settings)
        self._connection: Connection | None = None
        self._turn_responses: list[ObservationResponse] = []
        self._accepted_steps: list[tuple[dict[str, Any], ObservationResponse]] = []
        self._observation: dict[str, Any] = {}
        self.tools: Sequence[Tool] = ()

    async def reset(self) -> Sequence[Message]:
        """Start the episode. The pool limits the wait for a connection, which does not count towards the timeout."""
        task, config = self._task, self._config
        while True:
            self._connection = connection = await config.pool.acquire()
            is_reused, connection.was_used = connection.was_used, True
            try:
                async with asyncio.timeout(config.settings.timeout):
                    self._observation = await self._send_reset(connection)
                break
            except TimeoutError:
                message = f"{connection.url} did not reset within env.timeout ({config.settings.timeout:g} s)"
                raise RolloutError(message) from None
            except EpisodeRestartError:
                if not is_reused:  # A reused connection may have closed while idle, which is not a failed episode.
                    raise
                await self.close()
        if config.checks_determinism:
            reset_hash = formatting.hash_observation(self._observation)
            if config.reset_hashes.setdefault(hash(repr(task.extra)), reset_hash) != reset_hash:
                cause = f"{connection.url} returned a different first observation than before"
                raise EpisodeError(f"Task {task.task_id}: {cause}. {NONDETERMINISTIC_RESET_HINT}")
        if (system_prompt := config.settings.system_prompt) is None:
            system_prompt = config.server_info.system_prompt
        return build_initial_messages(task, system_prompt, formatting.format_observation(self._observation))

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        self._turn_responses, max_bytes = [], self._config.settings.limits.output_bytes
        if self.tools:
            messages, is_valid = await run_tool_calls(completion.tool_calls, self._call_tool, max_bytes)
            is_valid = is_valid and bool(self._accepted_steps)  # The server receives only calls, never the text.
        else:
            feedback, is_valid = await self._run_json_action(completion.content)
            messages = [Message("user", truncate_middle(feedback, max_bytes))]
        is_done = self._is_done or bool(self.tools and not completion.tool_calls)
        rewards = [response.reward for response in self._turn_responses]
        return self._rewards.record_turn(rewards, messages, is_done=is_done, is_valid=is_valid)

    async def truncate_episode(self) -> StepResult:
        return self._rewards.truncate_episode()

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._config.pool.release(connection)

    @property
    def _is_done(self) -> bool:
        return any(response.done for response in self._turn_responses)

    async def _send_reset(self, connection: Connection) -> dict[str, Any]:
        try:
            response = await connection.request_observation("reset", self._task.extra)
            if self._config.server_info.has_tools:
                mcp_tools = (await connection.request_observation("step", LIST_TOOLS_ACTION)).observation["tools"]
                self.tools = [formatting.convert_tool_schema(tool) for tool in mcp_tools]
        except MessageRejectedError as error:
            cause = f"rejected the reset arguments {self._task.extra!r:.200}: {error}"
            raise self._fail_episode(cause, retryable=error.is_execution_error) from None
        if response.done or (self._config.server_info.has_tools and not self.tools):
            raise RolloutError(f"{connection.url} {'is done' if response.done else 'has no tools'} right after a reset")
        return response.observation

    async def _run_json_action(self, content: str) -> tuple[str, bool]:
        """Return the feedback for the action in `content`, and whether the action was valid."""
        try:
            action = parse_json(content)
        except ValueError:
            action = None
        if not isinstance(action, dict):
            return "Invalid action. Reply with exactly one JSON object, and nothing else.", False
        try:
            return formatting.format_observation((await self._send_action(action)).observation) or "Go on.", True
        except MessageRejectedError as error:
            return f"Invalid action. {error}", False

    async def _call_tool(self, call: ToolCall) -> str:
        if self._is_done:
            raise ToolError("the episode is over, so this call did not run")
        if call.name not in (tool_names := [tool["function"]["name"] for tool in self.tools]):
            raise InvalidCallError.from_unknown_tool(call, tool_names)
        arguments = require_arguments(call)
        try:
            response = await self._send_action({"type": "call_tool", "tool_name": call.name, "arguments": arguments})
        except MessageRejectedError as error:
            raise InvalidCallError(str(error)) from None
        output, is_error = formatting.format_tool_result(response.observation)
        if is_error:
            raise ToolError(output)
        return output

    async def _send_action(self, action: dict[str, Any]) -> ObservationResponse:
        assert self._connection
        try:
            response = await self._connection.request_observation("step", action)
        except UnserializableRejectionError:
            await self._replay_on_new_connection()
            raise MessageRejectedError("A value was refused.") from None  # The model reads this text.
        except MessageRejectedError as error:
            if is_invalid_action(error, action, self._observation, self._config.server_info.observation_fields):
                raise
            raise self._fail_episode(f"failed in step: {error}") from None
        match response.observation:
            case {"error": {"error_type": "transport_error"} as error}:
                raise EpisodeRestartError(f"{self._connection.url}: {formatting.format_error(error)}")
        if cause := find_server_error(action, response):
            raise self._fail_episode(f"failed in step: {cause:.1000}")
        self._observation = response.observation
        self._accepted_steps.append((action, response))
        self._turn_responses.append(response)
        return response

    def _fail_episode(self, cause: str, *, retryable: bool = True) -> EpisodeError:
        """Return the error to raise. The connection is not reused, since its environment's state may be corrupt."""
        assert self._connection
        self._connection.is_reusable = False
        return EpisodeError(f"Task {self._task.task_id}: {self._connection.url} {cause}", retryable=retryable)

    async def _replay_on_new_connection(self) -> None:
        """Restore the state by resending the accepted actions. Raise `EpisodeRestartError` if a response differs."""
        await self.close()
        await self.reset()
        assert self._connection
        for action, expected in self._accepted_steps:
            try:
                actual = await self._connection.request_observation("step", action)
            except MessageRejectedError as error:
                raise EpisodeRestartError(
                    f"{self._connection.url} rejected an action that it had accepted: {error}"
                ) from None
            actual_hash, expected_hash = map(formatting.hash_observation, (actual.observation, expected.observation))
            if (actual_hash, actual.reward, actual.done) != (expected_hash, expected.reward, expected.done):
                raise EpisodeRestartError(f"{self._connection.url} closed the connection on an invalid action")
            self._observation = actual.observation
