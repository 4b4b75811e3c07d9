"""A typed Python function as a tool: its schema, the validation of its arguments, and its call."""

import errno
import functools
import inspect
import re
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from envs.errors import RolloutError, format_validation_errors
from envs.messages import ToolCall, make_tool
from envs.rewards.custom_grader import is_number
from envs.support import plugins
from envs.tools import FinalResult, InvalidCallError, ToolError, require_arguments

_OUTAGE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ENETUNREACH}


class FunctionTool:
    def __init__(self, name: str, function: Callable[..., Any], bound_parameter_count: int = 0) -> None:
        """Build the schema of `function`. The caller provides its first `bound_parameter_count` parameters."""
        if not re.fullmatch(r"\w{1,64}", name, re.ASCII):
            raise ValueError(f"a tool's name must have 1 to 64 ASCII letters, digits and underscores, got {name!r}")
        self.function, self.bound_parameter_count = function, bound_parameter_count
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = typing.get_type_hints(function, include_extras=True)
        self.returns_final_result = FinalResult in (hints.get("return"), *typing.get_args(hints.get("return")))
        fields: dict[str, Any] = {}
        for parameter in list(inspect.signature(function).parameters.values())[bound_parameter_count:]:
            key = parameter.name
            if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ValueError(f"the parameter {parameter} must have a type annotation and be passed by name")
            options: dict[str, Any] = {"description": descriptions[key]} if descriptions.get(key) else {}
            # The alias allows parameter names that pydantic reserves.
            hint = typing.Annotated[hints[key], Field(alias=key, **options)]  # type: ignore[valid-type]
            fields[f"p_{key}"] = (hint, ... if parameter.default is parameter.empty else parameter.default)
        self._argument_model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        parameters = self._argument_model.model_json_schema(schema_generator=_MinimalSchemaGenerator)
        del parameters["title"]
        self.schema = make_tool(name, (docstring.description or "").strip(), parameters)

    def validate_arguments(self, call: ToolCall) -> dict[str, Any]:
        """Return the arguments of `call`, converted to the parameter types. Raise `InvalidCallError` if invalid."""
        require_arguments(call)
        try:
            arguments = self._argument_model.model_validate_json(call.arguments)
        except ValidationError as error:
            raise InvalidCallError(f"wrong arguments: {format_validation_errors(error.errors())}") from None
        return {key.removeprefix("p_"): value for key, value in arguments}

    async def run_call(
        self,
        call: ToolCall,
        *bound_arguments: Any,
        run_function: Callable[[Any], Awaitable[Any]] = plugins.call_plugin_function,
    ) -> str | FinalResult:
        """Return the result of `call`. Convert an exception to `ToolError`, or an outage to `RolloutError`."""
        bound_function = functools.partial(self.function, *bound_arguments, **self.validate_arguments(call))
        try:
            if not isinstance(result := await run_function(bound_function), FinalResult):
                return plugins.convert_to_text(result)
            reward, correct = validate_score(f"the tool {call.name}", result.reward, result.correct)
            return FinalResult(plugins.convert_to_text(result.observation), reward, correct)
        except RolloutError:
            raise
        except (Exception, SystemExit) as error:
            message = f"{type(error).__name__}: {error}"
            if _is_outage(error):
                raise RolloutError(f"the tool {call.name} failed: {message}") from None
            raise ToolError(message) from None


def validate_score(source: str, reward: Any, correct: Any) -> tuple[float | None, bool | None]:
    """Return the `reward` and `correct` that `source` returned, as built-in types. `reward` defaults to `correct`."""
    if not (reward is None or is_number(reward)):
        raise RolloutError(f"{source} must return a number or None as reward, got {reward!r:.80}")
    if not (correct is None or (is_number(correct) and correct in (0, 1))):
        raise RolloutError(f"{source} must return True, False or None as correct, got {correct!r:.80}")
    reward = correct if reward is None else reward
    return None if reward is None else float(reward), None if correct is None else bool(correct)


def _is_outage(error: BaseException) -> bool:
    """Return whether `error` reports exhausted resources, a failed connection, or HTTP status 401, 429 or 5xx."""
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(status, int):
        return status in (401, 429) or status >= 500
    if isinstance(error, MemoryError | ConnectionError) or (
        isinstance(error, OSError) and error.errno in _OUTAGE_ERRNOS
    ):
        return True
    # HTTP clients wrap the socket's error. A built-in wrapper exception means that the tool rejects its arguments.
    cause = error.__cause__ or error.__context__
    return cause is not None and type(error).__module__ != "builtins" and _is_outage(cause)


class _MinimalSchemaGenerator(GenerateJsonSchema):
    """A generator of minimal schemas, which cost tokens in every prompt, with the `type` that chat templates expect."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}
