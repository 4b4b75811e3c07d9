"""A request's `tool_choice` and output format.

Constrained decoding would change the distribution that is trained. The policy is instructed instead, and its reply is
checked.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from envs.messages import Message, Tool


class Constraints(NamedTuple):
    tool_choice: str = "auto"
    """`auto`, `none` or `required`."""
    tool_name: str = ""
    """The tool that is required, if it is a specific one."""
    allows_parallel_calls: bool = True
    schema: dict[str, Any] | None = None
    """The JSON schema of a reply that calls no tool."""

    def validate(self, tools: list[Tool]) -> None:
        """Raise `ValueError` if these constraints are invalid for a request with `tools`."""
        if self.tool_choice not in ("auto", "none", "required"):
            raise ValueError(f"tool_choice must be auto, none, required or a function, got {self.tool_choice!r:.60}")
        if self.tool_choice == "required":
            names = [tool["function"]["name"] for tool in tools]
            if not names or (self.tool_name and self.tool_name not in names):
                raise ValueError(f"tool_choice requires {self.tool_name or 'a tool'}, but tools has {names!r:.200}")
        if self.schema is not None:
            _compile_schema(orjson.dumps(self.schema))

    def format_instruction(self, tools: list[Tool]) -> str:
        """Return the text that states these constraints to the policy. It is empty if there are none."""
        if self.tool_choice == "required":
            return f"Reply with a call to {f'the tool {self.tool_name}' if self.tool_name else 'a tool'}."
        sentences = ["Reply without calling a tool."] if tools and self.tool_choice == "none" else []
        if self.schema is not None:
            schema = orjson.dumps(self.schema).decode()
            sentences.append(f"Write your final answer as only JSON, with no code fence, in this schema: {schema}")
        return " ".join(sentences)

    def find_violation(self, reply: Message) -> str | None:
        """Return how `reply` violates these constraints, or None if it does not."""
        names = [call.name for call in reply.tool_calls]
        is_other_tool = self.tool_name and any(name != self.tool_name for name in names)
        if is_other_tool or self.tool_choice == ("none" if names else "required"):
            return f"tool_choice is {self.tool_name or self.tool_choice}, but the model called {names or 'no tool'}"
        if self.schema is None or names:
            return None
        from jsonschema import ValidationError
        from referencing.exceptions import Unresolvable

        try:
            _compile_schema(orjson.dumps(self.schema)).validate(orjson.loads(reply.content))
        except (orjson.JSONDecodeError, ValidationError, Unresolvable, RecursionError) as error:
            return f"the model's reply is not JSON in the requested schema: {str(error).partition(chr(10))[0]:.200}"
        return None


@lru_cache(maxsize=64)
def _compile_schema(schema_json: bytes) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators  # Deferred: most agents send no schema.
    from referencing import Registry

    schema = orjson.loads(schema_json)
    validator_class = validators.validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the output format is not a valid JSON schema: {error.message:.200}") from None
    return validator_class(schema, registry=Registry())  # The default registry would download a remote `$ref`.
