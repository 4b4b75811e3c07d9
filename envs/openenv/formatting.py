"""Conversion of a server's schemas, observations, tool results and errors to model input."""

import json
import re
from typing import Any

from envs.messages import Tool, make_tool

_OMITTED_FIELDS = ("metadata", "episode_id", "session_id", "timestamp")
_VOLATILE_FIELD = re.compile("(^|_)(id|uuid|at|time|elapsed)(_(s|ms|seconds))?$")


def format_system_prompt(description: str, action_schema: dict[str, Any]) -> str:
    schema = _remove_titles(action_schema)
    if "metadata" not in schema.get("required", ()):
        schema.get("properties", {}).pop("metadata", None)  # Every action inherits it, and the model does not set it.
    schema.pop("additionalProperties", None)
    instruction = "Each reply of yours is one action: exactly one JSON object, and nothing else. Its JSON schema:"
    return f"{description}\n\n{instruction}\n{_format_value(schema)}".lstrip()


def format_observation(observation: dict[str, Any]) -> str:
    """Return the only text field, or a `name: value` line per field. Omit `metadata` unless it is the only field."""
    if observation.keys() == {"metadata"} and isinstance(observation["metadata"], dict):
        observation = observation["metadata"]
    fields = {
        name: value for name, value in observation.items() if name not in _OMITTED_FIELDS and value not in (None, "")
    }
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return "\n".join(f"{name}: {_format_value(value)}" for name, value in fields.items())


def hash_observation(observation: dict[str, Any]) -> int:
    """Return a hash of `observation` that ignores ids and timestamps. It is stable only within a process."""
    stable_fields = {name: value for name, value in observation.items() if not _VOLATILE_FIELD.search(name)}
    return hash(format_observation(stable_fields))


def convert_tool_schema(mcp_tool: dict[str, Any]) -> Tool:
    parameters = mcp_tool.get("input_schema") or {"type": "object", "properties": {}}
    return make_tool(mcp_tool["name"], mcp_tool.get("description") or "", parameters)


def format_tool_result(observation: dict[str, Any]) -> tuple[str, bool]:
    """Return the text of the tool result in `observation`, and whether the call failed."""
    match observation:
        case {"error": {"message": message}} | {"error": str(message)} if message:
            return str(message), True
        case {"result": {"content": list(parts)} as result}:
            texts = [part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part for part in parts]
            return "\n".join(map(str, texts)), bool(result.get("is_error") or result.get("isError"))
        case {"result": result}:
            return _format_value(result), False
    return format_observation(observation), False


def format_error(error: dict[str, Any]) -> str:
    """Return the message of a server's `error` response, without the input that it quotes."""
    details = [f"{'.'.join(map(str, item.get('loc', ())))}: {item.get('msg')}" for item in error.get("errors") or ()]
    return ("; ".join(details[:3]) or str(error.get("message")))[:1000]


def _remove_titles(schema: Any) -> Any:
    """Return `schema` without generated titles, which repeat names. A property named `title` is a dict, and stays."""
    if isinstance(schema, list):
        return [_remove_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _remove_titles(value) for key, value in schema.items() if key != "title" or isinstance(value, dict)}


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
