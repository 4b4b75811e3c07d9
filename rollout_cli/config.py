"""Settings from an optional TOML file, overridden by flags."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import BaseModel, ValidationError, create_model

from envs.errors import InputError
from envs.rewards.settings import RewardSettings
from envs.settings import ComponentSettings
from envs.support.foreign_options import find_equivalent_setting, suggest_equivalent_setting
from envs.support.settings_model import FOREIGN_OPTION_ERROR, SettingsSection, normalize_setting_name, suggest_name
from rollout.settings import RolloutSettings
from trainer.settings import TrainSettings
from trainer.sft.settings import DERIVED


def load_settings[Settings: RolloutSettings](
    model: type[Settings], path: Path | None, flags: RolloutSettings | None = None
) -> Settings:
    """Return the file at `path`, overridden by `flags`, as a `model`. Other commands' settings are ignored."""
    file_model = model if issubclass(model, TrainSettings) else TrainSettings
    merged, overrides = (
        layer.model_dump(exclude_unset=True, include=set(model.model_fields)) if layer else {}
        for layer in (_read_config_file(path, file_model) if path else None, flags)
    )
    for table in overrides.get("policy", {}).values():
        if isinstance(table, dict):
            table.update({key: _parse_flag_value(value) for key, value in table.items()})
    _merge_tables(merged, overrides)
    try:
        return model.model_validate(merged)
    except ValidationError as error:  # The file and the flags are each valid, but conflict.
        raise InputError(format_settings_error(error)) from error


def select_settings(model: type[BaseModel], names: Collection[str]) -> type[SettingsSection]:
    """Return a model with only the dotted `names` of `model`, for a command that has no other flags."""
    fields: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if name in names:
            hidden_default = Annotated[field.annotation, Parameter(show_default=False)]  # type: ignore[name-defined]
            fields[name] = hidden_default if DERIVED in field.metadata else field.annotation, field
        elif nested_names := [item.removeprefix(f"{name}.") for item in names if item.startswith(f"{name}.")]:
            fields[name] = (section := select_settings(type(field.default), nested_names)), section()
    return create_model(model.__name__, __base__=SettingsSection, **fields)


def _parse_flag_value(value: Any) -> Any:
    """Parse `value` as JSON if possible. Flags of free-form tables arrive as strings, unlike typed TOML values."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _read_config_file(path: Path, model: type[TrainSettings]) -> TrainSettings:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return model.model_validate(tomllib.loads(text))
    except OSError as error:
        raise InputError(describe_foreign_argument(str(path)) or f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: the file is not UTF-8 text.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from error
    except ValidationError as error:
        keys = [str(part) for part in error.errors()[0]["loc"]]
        raise InputError(f"{path}{_format_line_suffix(keys, text)}: {format_settings_error(error, model)}") from error


def format_settings_error(error: ValidationError, model: type[BaseModel] = TrainSettings) -> str:
    """Return the first failure in `error` as one sentence, which may suggest a setting of `model`."""
    details = error.errors()[0]
    name = ".".join(map(str, details["loc"]))
    if details["type"] == "value_error":
        return f"{details['ctx']['error']}."
    if details["type"] == FOREIGN_OPTION_ERROR:
        return f"there is no setting {name}. {details['msg']}"
    if details["type"] != "extra_forbidden":
        return f"{name}: {details['msg']}, not {details['input']!r}."
    match details["loc"]:
        case (*_, "mixture" | "rewards" as list_name, int(), key):
            table_class = ComponentSettings if list_name == "mixture" else RewardSettings
            return f"there is no setting {name}.{suggest_name(str(key), table_class.model_fields)}"
    names = list(list_setting_names(model))
    same_key_names = [candidate for candidate in names if candidate.rpartition(".")[2] == details["loc"][-1]]
    suggestion = f" Did you mean {same_key_names[0]}?" if same_key_names else suggest_name(name, names)
    return f"there is no setting {name}.{suggestion}"


def describe_foreign_argument(argument: str) -> str | None:
    """Return the error for the unknown `argument` if it is a flag of verl or TRL, or any Hydra override."""
    if not (match := re.match(r"--([\w.-]+)|\+*([\w.]+)=", argument)):
        return None
    option = match[1] or match[2]
    name, own_names = normalize_setting_name(option), set(list_setting_names(TrainSettings))
    section, _, key = name.partition(".")
    if name not in own_names and (setting := find_equivalent_setting(key if key and section in own_names else name)):
        flag = "--" + setting.removeprefix("--").replace("_", "-")
        return f"there is no option {option}. {suggest_equivalent_setting(setting, flag)}"
    hint = "Settings are flags, as in --steps 100. docs/migrating.md lists those that replace verl's options."
    return f"{option}=... is not a flag or a settings file. {hint}" if match[2] else None


def list_setting_names(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from list_setting_names(type(field.default), f"{prefix}{name}.")


def _format_line_suffix(keys: list[str], text: str) -> str:
    """Return `:N` for the line of `text` that sets the nested `keys`. `tomllib` keeps no positions."""
    lines = text.split("\n")
    for line_count in range(1, min(len(lines), 1000) + 1):
        with suppress(tomllib.TOMLDecodeError, LookupError, AttributeError, ValueError):
            table: Any = tomllib.loads("\n".join(lines[:line_count]) + "\n")
            for key in keys:
                if isinstance(table, list):
                    table = table[int(key)]
                else:
                    table = {normalize_setting_name(name): value for name, value in table.items()}[key]
            return f":{line_count}"
    return ""


def _merge_tables(target: dict[str, Any], overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge_tables(target[key], value)
        else:
            target[key] = value
