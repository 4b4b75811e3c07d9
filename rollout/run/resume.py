"""Compatibility checks between a stored run and the command that resumes it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from envs.rewards.settings import drop_adjustable_options
from envs.settings import EnvSettings
from envs.support.redaction import drop_redacted
from envs.support.settings_model import ADJUSTABLE
from envs.support.storage import Location, PathOrUri, list_directory, resolve_location
from envs.tasks import is_held_out
from rollout.dump.reader import read_splits
from rollout.run.manifest import Manifest, read_manifest
from rollout.settings import RolloutSettings

DATA_DIGEST_KEY = "data_digest"
"""The key of a fine-tuning run's `run.json` with the digest of its training conversations."""
TEACHER_KEY = "teacher"
"""The key of a training run's `run.json` with `Teacher.identity`."""
_MAX_LISTED_TASKS = 5


def restore_stored_defaults[Settings: RolloutSettings](settings: Settings, out: PathOrUri) -> Settings:
    """Return `settings` with the reply format, layout inference, LoRA targets and prompt limit of a run in `out`."""
    if not (stored := read_resumed_manifest(out)):
        return settings
    reply = stored["settings"]["env"].get("reply", "json")
    env = settings.env.restore_defaults(reply, stored.get("infers_layouts", False))
    policy = settings.policy.restore_defaults(
        skips_unsupported_layers=stored.get("skips_unsupported_layers", False),
        reserves_max_tokens=stored.get("reserves_max_tokens", False),
    )
    return settings.model_copy(update={"env": env, "policy": policy})


def read_stored_values(out: PathOrUri, names: Iterable[str]) -> dict[str, Any]:
    """Return the value of each of the dotted `names` that the run in `out` has stored, if it has results."""
    stored, values = read_resumed_manifest(out).get("settings", {}), {}
    for name in names:
        section, _, key = name.rpartition(".")
        if key in (table := stored.get(section, {}) if section else stored):
            values[name] = table[key]
    return values


def read_resumed_manifest(out: PathOrUri) -> Manifest:
    """Return the manifest of the run in `out`, which is empty unless that run has results."""
    directory = resolve_location(out)
    return read_manifest(directory) if (directory / "run.json").exists() and has_results(directory) else {}


def has_results(directory: Location) -> bool:
    return any(list_directory(directory / name) for name in ("data", "checkpoints"))


def find_incompatible_changes(
    directory: Location, stored: Manifest, current: Manifest, settings_class: type[BaseModel]
) -> list[str]:
    """Return a description of each change from `stored` to `current` that prevents resuming the run in `directory`."""
    if stored["command"] != current["command"]:
        return [f"the command was {stored['command']}, and is now {current['command']}"]
    old_url, new_url = (manifest["settings"]["policy"]["base_url"] for manifest in (stored, current))
    if (old_url is None) != (new_url is None):
        return [_format_change("policy.base_url", old_url, new_url)]
    changes = list(_find_changed_settings(stored["settings"], current["settings"], settings_class))
    if stored.get("weights") not in (None, current["weights"]):
        changes.append("the weights in policy.model have changed")
    if stored.get(DATA_DIGEST_KEY) != current.get(DATA_DIGEST_KEY):
        changes.append("the training conversations in data have changed")
    if stored.get(TEACHER_KEY) != current.get(TEACHER_KEY):
        changes.append("the model in trainer.teacher has changed")
    # An edit of code or of its input may fix pending failures. Training never retries, so only new ones count there.
    if current["failures"] <= (stored.get("failures", 0) if current["command"] == "train" else 0):
        changes += _find_changed_reward_inputs(stored, current)
        changes += [
            f'{file} was edited (if the edit does not change rewards, remove the file from "code" in run.json)'
            for file, digest in stored.get("code", {}).items()
            if current["code"].get(file, digest) != digest
        ]
    task_changes = [
        f"task {task_id} was {'edited' if task_id in current['tasks'] else 'removed or edited'}"
        for task_id, fingerprint in stored["tasks"].items()
        if current["tasks"].get(task_id) != fingerprint
    ] + _find_changed_splits(directory, stored, current)
    if len(task_changes) > _MAX_LISTED_TASKS:
        task_changes[_MAX_LISTED_TASKS:] = [f"and {len(task_changes) - _MAX_LISTED_TASKS} more tasks"]
    return changes + task_changes


def _find_changed_settings(
    old: dict[str, Any], new: dict[str, Any], settings_class: type[BaseModel], prefix: str = ""
) -> Iterator[str]:
    """Describe each non-adjustable setting that differs. A setting that `old` lacks is taken to have its default."""
    for name, field in settings_class.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _find_changed_settings(old.get(name, {}), new[name], type(field.default), f"{prefix}{name}.")
        elif ADJUSTABLE in field.metadata:
            continue
        elif name == "mixture":
            yield from _find_changed_components(old, new)
        elif name == "rewards":
            if (tables := drop_adjustable_options(old.get(name, []))) != drop_adjustable_options(new[name]):
                yield _format_change(prefix + name, tables, drop_adjustable_options(new[name]))
        elif drop_redacted(old_value := old.get(name, field.default)) != drop_redacted(new[name]):
            yield _format_change(prefix + name, old_value, new[name])


def _find_changed_components(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """Describe the changes in the mixture of the `env` settings `new`. A removed table is reported by its tasks."""
    old_tables = {table["label"]: table for table in old.get("mixture", ())}
    if bool(old_tables) != bool(new["mixture"]):
        yield f"env.mixture was {'removed' if old_tables else 'added'}"
    for table in new["mixture"]:
        if old_table := old_tables.get(table["label"]):
            old_values, new_values = (env | item | {"mixture": []} for env, item in ((old, old_table), (new, table)))
            for values, env in ((old_values, old), (new_values, new)):
                values["limits"] = env["limits"] | values["limits"]
            yield from _find_changed_settings(old_values, new_values, EnvSettings, f"env.mixture.{table['label']}.")


def _find_changed_reward_inputs(stored: Manifest, current: Manifest) -> list[str]:
    """Describe the edits that task fingerprints omit. A manifest of an earlier release has no `reward_inputs`."""
    if "reward_inputs" not in stored:
        return []
    old, new = stored["reward_inputs"], current["reward_inputs"]
    task_ids = [
        task_id
        for task_id, fingerprint in stored["tasks"].items()
        if current["tasks"].get(task_id) == fingerprint and old.get(task_id) != new.get(task_id)
    ]
    return [
        f"the alternative answers or the columns for reward functions were edited in {len(task_ids)} task(s), such as "
        f'{task_id} (if the edit does not change rewards, remove "reward_inputs" from run.json)'
        for task_id in task_ids[:1]
    ]


def _find_changed_splits(directory: Location, stored: Manifest, current: Manifest) -> list[str]:
    changes = [
        (task_id, old, new)
        for task_id, old in _read_stored_splits(directory, stored).items()
        if task_id in current["tasks"] and (new := current["splits"].get(task_id, "train")) != old
    ]
    # A held-out split that the run has already trained on may be relabelled as a training split.
    trained_splits = set(read_splits(directory).values()) if changes and stored["command"] == "train" else ()
    return [
        _format_change(f"the split of task {task_id}", old, new)
        for task_id, old, new in changes
        if not (old in trained_splits and is_held_out(old) and not is_held_out(new))
    ]


def _read_stored_splits(directory: Location, stored: Manifest) -> dict[str, str]:
    """Return each task's split from `stored["splits"]`, which omits `train`, or from the rows if that key is absent."""
    if "splits" in stored:
        return dict.fromkeys(stored["tasks"], "train") | stored["splits"]
    splits = {}
    evaluations = [] if stored["settings"].get("eval", {}).get("tasks") else list_directory(directory / "eval")
    if evaluations and (evaluations[-1] / "run.json").exists():
        # Match fingerprints too: an `eval.tasks` that was set earlier may reuse the run's task ids.
        same_tasks = dict(read_manifest(evaluations[-1])["tasks"].items() & stored["tasks"].items())
        splits = {task_id: split for task_id, split in read_splits(evaluations[-1]).items() if task_id in same_tasks}
    return splits | read_splits(directory)


def _format_change(name: str, old: Any, new: Any) -> str:
    return f"{name} was {json.dumps(old)}, and is now {json.dumps(new)}"
