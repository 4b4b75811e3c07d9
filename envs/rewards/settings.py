"""The settings of one reward function, a table of `env.rewards`."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_serializer, model_validator

from envs.support.plugins import PluginReference
from envs.support.settings_model import ADJUSTABLE, SettingsSection, validate_url, validate_variable_name

ENDPOINT_OPTIONS = {"model", "base_url", "api_key_env", "reasoning_effort", "max_requests"}
ENDPOINT_OPTIONS |= {"input_price", "output_price"}
"""The options of `judge` that mean the same as the `policy` settings with these names."""
_BUILTIN_OPTIONS = {"length": {"max_tokens", "buffer_tokens"}, "judge": {"rubric", "rank", "max_tokens"}}
_BUILTIN_OPTIONS["judge"] |= ENDPOINT_OPTIONS


def _validate_base_url(url: str) -> str:
    return validate_url(url, "env.rewards.base_url", "http://localhost:8000/v1", "/chat/completions")


class RewardSettings(SettingsSection):
    function: PluginReference
    """The reward function: `file.py:function`, `module:function`, `length`, `judge`, or in Python a callable."""
    weight: float = 1
    """The factor of the function's value in the reward."""
    max_tokens: PositiveInt | None = None
    """For `length`, the token count whose value is -1. For `judge`, the token limit of its response."""
    buffer_tokens: PositiveInt | None = None
    """For `length`, the number of tokens before `max_tokens` over which the value falls from 0. By default, all."""
    rubric: Annotated[str, Field(min_length=1)] | None = None
    """The criteria by which `judge` scores a reply."""
    rank: bool | None = None
    """Whether `judge` ranks a group's replies in one request."""
    model: Annotated[str, Field(min_length=1)] | None = None
    reasoning_effort: str | None = None
    base_url: Annotated[Annotated[str, AfterValidator(_validate_base_url)] | None, ADJUSTABLE] = None
    api_key_env: Annotated[str | None, ADJUSTABLE] = None
    max_requests: Annotated[PositiveInt | None, ADJUSTABLE] = None
    input_price: Annotated[NonNegativeFloat | None, ADJUSTABLE] = None
    output_price: Annotated[NonNegativeFloat | None, ADJUSTABLE] = None

    @property
    def builtin_name(self) -> str | None:
        """The value of `function`, unless that refers to the user's code."""
        return self.function if isinstance(self.function, str) and ":" not in self.function else None

    @model_validator(mode="before")
    @classmethod
    def _expand_function(cls, value: Any) -> Any:
        """Accept a bare function in place of a table, and from a flag a table as JSON."""
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                return json.loads(value)
            except ValueError as error:
                raise ValueError(f"a table of env.rewards must be valid JSON: {error}") from None
        return {"function": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        builtin = self.builtin_name
        if builtin is not None and builtin not in _BUILTIN_OPTIONS:
            raise ValueError(f"env.rewards must name length, judge, file.py:function or module:name, got {builtin!r}")
        options = {name for name, value in self if value is not None} - {"function", "weight"}
        for name in sorted(options - _BUILTIN_OPTIONS.get(builtin or "", set())):
            owners = " and ".join(owner for owner, names in _BUILTIN_OPTIONS.items() if name in names)
            raise ValueError(f"env.rewards.{name} is an option of {owners}, not of {builtin or 'a custom function'}")
        if builtin == "judge" and (missing := {"rubric", "model", "base_url"} - options):
            raise ValueError(f"env.rewards: the table of judge needs {' and '.join(sorted(missing))}")
        if self.api_key_env is not None:
            validate_variable_name(self.api_key_env, "env.rewards.api_key_env")
        return self

    @model_serializer(mode="wrap")
    def _omit_unset_options(self, serialize: Any) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}


def has_judge(rewards: Iterable[RewardSettings]) -> bool:
    return any(reward.function == "judge" for reward in rewards)


def drop_adjustable_options(tables: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the stored `tables` of `env.rewards` without the options that may change on resume."""
    adjustable = {name for name, field in RewardSettings.model_fields.items() if ADJUSTABLE in field.metadata}
    return [{name: value for name, value in table.items() if name not in adjustable} for table in tables]
