"""The built-in environments. To add one, subclass `EnvironmentSpec` and list the class here."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Set
from functools import cache
from typing import TYPE_CHECKING

from envs.base import EnvironmentSpec
from envs.errors import InputError
from envs.support.settings_model import normalize_setting_name

if TYPE_CHECKING:
    from envs.settings import EnvSettings

ENVIRONMENTS = {
    "quant_desk": "envs.quant_desk.spec:QuantDeskSpec",
    "coding": "envs.coding.spec:CodingSpec",
    "openenv": "envs.openenv.spec:OpenEnvSpec",
    "agent": "envs.agent.spec:AgentSpec",
}
"""The spec class for each `env.name`. A class is imported on first use."""
_CUSTOM_SPEC = "envs.custom.spec:CustomSpec"
COMMON_SETTINGS = frozenset(
    {"name", "tasks", "columns", "attempts", "rewards", "system_prompt", "workers", "timeout", "mixture"}
)
_COMPONENT_SETTINGS = {"label", "weight", "eval_tasks"}
_FORMER_DEFAULTS = {"reply": "json"}
"""Values that stored runs and settings files of any environment contain."""


def validate_environment_name(name: str) -> str:
    """Return `name` as a key of `ENVIRONMENTS`, or unchanged if it refers to a user's class."""
    if ":" in name:
        return name
    if (normalized := normalize_setting_name(name)) not in ENVIRONMENTS:
        raise ValueError(f"env.name must be {', '.join(ENVIRONMENTS)}, file.py:Class or module:Class, got {name!r}")
    return normalized


def create_spec(settings: EnvSettings) -> EnvironmentSpec:
    """Return the spec that `settings.name` selects. Raise `InputError` for a setting that it would ignore."""
    for setting in find_ignored_settings(settings, get_setting_names(settings.name)):
        owner, *others = (name for name in ENVIRONMENTS if setting in _import_spec_class(name).setting_names)
        alternatives = f"It also applies to env.name {' and '.join(others)}. " if others else ""
        raise InputError(
            f"env.{setting} is a setting of the {owner} environment, but env.name is {settings.name}. "
            f"{alternatives}Add --env.name {owner}."
        )
    return _import_spec_class(settings.name)(settings)


def find_ignored_settings(settings: EnvSettings, read_names: Set[str]) -> Iterator[str]:
    """Yield the fields of `settings` that differ from their defaults and are not among `read_names`."""
    for setting in sorted(settings.model_fields_set - read_names - _COMPONENT_SETTINGS):
        default = type(settings).model_fields[setting].default
        if getattr(settings, setting) not in (default, _FORMER_DEFAULTS.get(setting, default)):
            yield setting


def get_setting_names(name: str) -> frozenset[str]:
    """Return the fields of `EnvSettings` that the environment `name` reads."""
    return COMMON_SETTINGS | _import_spec_class(name).setting_names


@cache
def _import_spec_class(name: str) -> type[EnvironmentSpec]:
    return pkgutil.resolve_name(ENVIRONMENTS.get(name, _CUSTOM_SPEC))
