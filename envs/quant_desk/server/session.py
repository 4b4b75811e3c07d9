"""The episode state and message handling of one WebSocket connection."""

import json
import uuid
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from envs.errors import format_validation_errors
from envs.messages import Message
from envs.quant_desk import QuantDesk
from envs.quant_desk.server.catalog import RequestError, TaskCatalog, format_prompt
from envs.quant_desk.server.schemas import (
    Action,
    Observation,
    ObservationResponse,
    ResetRequest,
    RpcRequest,
    State,
    TaskSelector,
)


class Session:
    """The state of one connection, which runs one episode at a time."""

    def __init__(self, catalog: TaskCatalog, attempts: int) -> None:
        self._catalog, self._attempts = catalog, attempts
        self._env: QuantDesk | None = None
        self._state = State()

    def reset(self, selector: TaskSelector, episode_id: str | None = None) -> ObservationResponse:
        task = self._catalog.select_task(selector)
        self._env = QuantDesk(task, self._attempts)
        self._state = State(episode_id=uuid.uuid4().hex if episode_id is None else episode_id, task_id=task.task_id)
        observation = Observation(prompt=format_prompt(task))
        return ObservationResponse(observation=observation, reward=None, done=False, metadata={"task_id": task.task_id})

    async def step(self, action: Action) -> ObservationResponse:
        if self._env is None or self._state.done:
            raise RequestError("No episode is in progress. Send a reset first.")
        result = await self._env.step(Message("assistant", json.dumps({"answer": action.answer})))
        self._state.step_count += 1
        self._state.done = result.done
        if result.done:
            return ObservationResponse(observation=Observation(), reward=result.episode_reward, done=True)
        observation = Observation(feedback=result.messages[0].content)
        return ObservationResponse(observation=observation, reward=result.reward, done=False)

    async def handle_frame(self, frame: str | bytes) -> dict[str, Any] | None:
        """Return the response to `frame`, which may be malformed, or None if the connection should close."""
        try:
            message = from_json(frame, allow_inf_nan=False)
        except ValueError as error:
            return _build_error("INVALID_JSON", f"Invalid JSON: {error}")
        if not isinstance(message, dict):
            return _build_error("VALIDATION_ERROR", 'A message must be a JSON object, such as {"type": "reset"}.')
        try:
            return await self._dispatch_message(message.get("type"), message.get("data", {}))
        except ValidationError as error:
            errors = summarize_errors(error.errors())
            return _build_error("VALIDATION_ERROR", format_validation_errors(errors), errors=errors)
        except RequestError as error:
            return _build_error("EXECUTION_ERROR", str(error))

    async def _dispatch_message(self, message_type: Any, data: Any) -> dict[str, Any] | None:
        match message_type:
            case "step":
                result = await self.step(Action.model_validate(data))
            case "reset":
                # If the reset fails, an answer for the new task must not be graded against the previous one.
                self._env, self._state = None, State()
                request = ResetRequest.model_validate(data)
                result = self.reset(request, request.episode_id)
            case "state":
                return {"type": "state", "data": self._state.model_dump()}
            case "mcp":
                return {"type": "mcp", "data": handle_rpc(json.dumps(data))}
            case "close":
                return None
            case _:
                message = f"type must be reset, step, state, mcp or close, got {message_type!r:.60}."
                return _build_error("UNKNOWN_TYPE", message)
        return {"type": "observation", "data": result.model_dump(exclude_unset=True)}


def handle_rpc(body: str | bytes) -> dict[str, Any]:
    """Return the response to the MCP JSON-RPC request in `body`. The environment has no tools."""
    try:
        request = RpcRequest.model_validate_json(body)
    except ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid":
            return _build_rpc_error(None, -32700, "Parse error")
        return _build_rpc_error(None, -32600, "Invalid request")
    if request.method == "tools/list":
        return {"jsonrpc": "2.0", "id": request.id, "result": {"tools": []}}
    if request.method == "tools/call":
        return _build_rpc_error(request.id, -32602, "This environment has no tools")
    return _build_rpc_error(request.id, -32601, "Method not found")


def summarize_errors(errors: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the first 5 of pydantic's `errors` without their input, which may be large or not JSON-serializable."""
    return [
        {"type": error["type"], "loc": [f"{part!s:.60}" for part in error["loc"]], "msg": error["msg"]}
        for error in list(errors)[:5]
    ]


def _build_error(code: str, message: str, **details: Any) -> dict[str, Any]:
    return {"type": "error", "data": {"message": message, "code": code, **details}}


def _build_rpc_error(request_id: str | int | None, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
