"""The base class of all settings sections, and the validators that several sections share."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from envs.support.foreign_options import find_equivalent_setting, suggest_equivalent_setting
from envs.support.redaction import FREE_FORM_SETTINGS, REDACTED, Redactor, is_secret_name

ADJUSTABLE = "adjustable"
"""The marker of a setting that may change on resume, since it affects how a run executes and not its identity."""
FOREIGN_OPTION_ERROR = "foreign_option"
"""The type of the validation error for an option of verl or TRL."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or an empty string."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(valid_names), n=1))


def normalize_setting_name(key: str) -> str:
    return key.lower().replace("-", "_")


def reject_redacted(value: Any, setting: str) -> None:
    if REDACTED in str(value):
        raise ValueError(f"{setting} contains {REDACTED}. Replace it with the secret")


def validate_url(url: str, setting: str, example: str, suffix: str, hint: str = "") -> str:
    parts = urlsplit(url.strip())
    has_secret_name = any(name == "code" or is_secret_name(name) for name, _ in parse_qsl(parts.query))
    if "@" in parts.netloc or has_secret_name or re.search("key|token|secret", parts.query, re.IGNORECASE):
        raise ValueError(f"{setting} is stored with the run, so it must not contain a secret{hint}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{setting} must be a URL such as {example}, got {url!r}")
    return parts._replace(path=parts.path.rstrip("/").removesuffix(suffix)).geturl()


def validate_variable_name(name: str, setting: str) -> str:
    """Return `name` if it is an environment variable name. The error omits it, because it may be the API key."""
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError(f"{setting} must be the uppercase name of an environment variable, not the key itself")
    return name


def _reject_foreign_options(keys: tuple[str, ...], value: Any) -> None:
    """Raise `ValidationError` if the unknown `keys`, or any in the table `value`, are an option of verl or TRL."""
    if setting := find_equivalent_setting(".".join(keys)):
        error = PydanticCustomError(FOREIGN_OPTION_ERROR, "{hint}", {"hint": suggest_equivalent_setting(setting)})
        raise ValidationError.from_exception_data("settings", [InitErrorDetails(type=error, loc=keys, input=None)])
    for key, entry in value.items() if isinstance(value, dict) else ():
        _reject_foreign_options((*keys, normalize_setting_name(str(key))), entry)


class SettingsSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Mask secrets in `repr` and `str`. `model_dump` keeps them."""
        for name, value in super().__repr_args__():
            is_free_form = any(name in names for names in FREE_FORM_SETTINGS.values())
            yield name, Redactor().redact_value(value, [str(name)]) if is_free_form else value

    def is_set(self, name: str) -> bool:
        """Return whether the setting `name`, which may be dotted, was given a value other than None."""
        key, _, nested_name = name.partition(".")
        if nested_name:
            return getattr(self, key).is_set(nested_name)
        return key in self.model_fields_set and getattr(self, key) is not None

    def replace_value(self, name: str, value: Any) -> Self:
        """Return a copy in which the setting `name`, which may be dotted, is `value`, without validating it."""
        key, _, nested_name = name.partition(".")
        return self.model_copy(
            update={key: getattr(self, key).replace_value(nested_name, value) if nested_name else value}
        )

    @model_validator(mode="before")
    @classmethod
    def _normalize_table(cls, table: Any) -> Any:
        """Accept the keys of `table` in any letter case, and with hyphens as in flags."""
        if isinstance(table, SettingsSection):
            table = table.model_dump(exclude_unset=True)
        if not isinstance(table, dict):
            return table
        result = {}
        for key, value in table.items():
            name = normalize_setting_name(key)
            if name in result:
                raise ValueError(f"{name} is set twice")
            if name not in cls.model_fields:
                _reject_foreign_options((name,), value)
            # pydantic would coerce True to the number 1, but accepts "true" only for a boolean field.
            result[name] = str(value).lower() if isinstance(value, bool) else value
        return result
