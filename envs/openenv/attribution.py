"""Attribution of a step's error to the model or the server. An ambiguous error is attributed to the server."""

import re
from typing import Any

from envs.openenv.client import MessageRejectedError, ObservationResponse

# The stock server derives a tool error's `error_type` from keywords in its message: "401 invalid API key" becomes
# `invalid_args`, and a wrongly typed argument `execution_error`. So FastMCP's message formats take precedence.
_ARGUMENT_ERROR = re.compile(r"\d+ validation errors? for call\[")
_TOOL_EXCEPTION = re.compile(
    r"Error calling tool|Invalid structured content|Output validation error|\d+ validation errors? for (?!call\[)"
)
_SIGNATURE_ERROR = r"(\S+\.)?{name}\(\) (missing \d+ required|got an unexpected keyword argument)"


def is_invalid_action(
    error: MessageRejectedError, action: dict[str, Any], observation: dict[str, Any], observation_fields: frozenset[str]
) -> bool:
    """Return whether `action`, sent after `observation`, caused `error`.

    `observation_fields` are the fields that the observation schema has and the action schema lacks.
    """
    if not error.is_execution_error:  # The stock server also sends VALIDATION_ERROR for an invalid observation.
        return not any(name in observation_fields and name not in action for name in error.field_names)
    if isinstance(action.get("type"), list | dict) and "unhashable" in str(error):
        return True  # The stock server looks `type` up in a dict before it validates the action.
    return _is_illegal_move(action, observation.get("legal_actions"))


def find_server_error(action: dict[str, Any], response: ObservationResponse) -> str | None:
    """Return the message of the server failure that `response` to `action` reports in its observation, if any."""
    match response.observation:
        case {"error": {"error_type": error_type, **details}}:
            message = str(details.get("message") or error_type)
            return None if _is_invalid_call(str(action.get("tool_name")), error_type, message) else message
        case {"result": {"content": [{"text": str(message)}, *_]} as output} if (
            output.get("is_error") or output.get("isError")
        ) and _TOOL_EXCEPTION.match(message):
            return message
        case {"error": str(message)} | {"metadata": {"error": str(message)}} if (
            message and response.done and response.reward is None
        ):
            return message
    return None


def _is_invalid_call(tool_name: str, error_type: Any, message: str) -> bool:
    if _ARGUMENT_ERROR.match(message) or re.match(_SIGNATURE_ERROR.format(name=re.escape(tool_name)), message):
        return True
    return error_type in ("invalid_args", "tool_not_found") and not _TOOL_EXCEPTION.match(message)


def _is_illegal_move(action: dict[str, Any], legal_actions: Any) -> bool:
    """Return whether `legal_actions` lists integer ids, and `action` has integer values of which none is listed."""
    if not (isinstance(legal_actions, list) and legal_actions and all(type(item) is int for item in legal_actions)):
        return False
    # Pydantic coerces "3", 3.0 and true to integers.
    values = [str(int(value) if isinstance(value, bool) else value).strip() for value in action.values()]
    action_ids = {float(value) for value in values if re.fullmatch(r"[-+]?\d+(\.0*)?", value)}
    return bool(action_ids) and action_ids.isdisjoint(legal_actions)
