"""The manifest, `run.json`: a run's settings, and digests of its tasks, code and initial weights."""

import hashlib
import json
import os
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from envs.errors import InputError
from envs.registry import get_setting_names
from envs.settings import EnvSettings
from envs.support.plugins import hash_plugins
from envs.support.redaction import redact_settings
from envs.support.storage import Location, list_directory, write_json
from envs.tasks import Task
from rollout.settings import PolicySettings, RolloutSettings

type Manifest = dict[str, Any]

FORMAT_VERSION = 1
_PACKAGES = ("rollout-service", "ray", "torch", "transformers", "vllm")
_SAMPLE_BYTES = 4096


def build_manifest(
    command: str, run_id: str, settings: RolloutSettings, tasks: Iterable[Task], failure_count: int
) -> Manifest:
    """Return the manifest of a run of `command` that starts with `failure_count` records in `failures.jsonl`."""
    fingerprints, splits, reward_inputs = {}, {}, {}
    for task in tasks:
        fingerprints[task.task_id] = compute_task_fingerprint(task)
        if task.split != "train":
            splits[task.task_id] = task.split
        if task.alternatives or task.row:
            # A table gives a row a null for each column that only other rows have.
            columns = {name: value for name, value in (task.row or {}).items() if value is not None}
            reward_inputs[task.task_id] = _hash_values(sorted(task.alternatives), columns)
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "run_id": run_id,
        "settings": redact_settings(settings.model_dump(mode="json")),
        "packages": {name: package.version for name in _PACKAGES for package in distributions(name=name)},
        "weights": hash_weights(settings.policy),
        "failures": failure_count,
        "code": _hash_plugin_files(settings.env),
        "infers_layouts": settings.env.infers_layouts,
        "skips_unsupported_layers": settings.policy.skips_unsupported_layers,
        "reserves_max_tokens": settings.policy.reserves_max_tokens,
        "tasks": fingerprints,
        "splits": splits,
        "reward_inputs": reward_inputs,
    }


def read_manifest(directory: Location) -> Manifest:
    """Return the manifest in `directory` with its secrets redacted. Raise InputError if it is missing or invalid."""
    if not (path := directory / "run.json").exists():
        raise InputError(f"{directory} is not a run directory: it has no run.json.")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
        if version == FORMAT_VERSION and (missing := {"run_id", "command", "settings", "tasks"} - manifest.keys()):
            raise KeyError(min(missing))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt, or was not written by this program: {error}") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this release reads version {FORMAT_VERSION}.")
    return manifest | {"settings": redact_settings(manifest["settings"])}  # An earlier release stored secrets.


def read_environments(manifest: Manifest) -> dict[str, EnvSettings]:
    """Return the settings that determine how the rows of each label in `manifest` are scored."""
    stored = manifest["settings"]["env"]
    environments = {}
    for table in stored.get("mixture") or [{}]:
        name, reward = ((stored | table)[key] for key in ("name", "reward"))
        update = {"reward": reward} if "reward" in get_setting_names(name) else {}
        environments[table.get("label", "")] = EnvSettings(name=name).model_copy(update=update)
    return environments


def write_manifest(directory: Location, manifest: Manifest) -> None:
    write_json(directory / "run.json", manifest, indent=2)


def redact_evaluation_manifests(directory: Location) -> None:
    """Redact the manifests under `eval/` if the manifest in `directory` contains a secret, since they then do too."""
    if (path := directory / "run.json").exists() and json.loads(path.read_bytes()) != read_manifest(directory):
        for evaluation in list_directory(directory / "eval"):
            if (evaluation / "run.json").exists():
                write_manifest(evaluation, read_manifest(evaluation))


def compute_task_fingerprint(task: Task) -> str:
    return _hash_values(task.prompt, task.gold, task.grader, task.history, task.extra)


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def hash_weights(policy: PolicySettings) -> str | None:
    """Hash evenly spaced samples of a local model's weight files, which can be replaced, as in a run's `model/`."""
    paths = [] if policy.is_endpoint else sorted(Path(policy.model).expanduser().glob("*.safetensors"))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // 256)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16] if paths else None


def _hash_plugin_files(env: EnvSettings) -> dict[str, str]:
    """Return a digest of the user's code in `env`, since an edit can change rewards."""
    digests: dict[str, str] = {}
    for label, component in env.components.items():
        references = [component.name, component.grader or "", component.agent or "", *(component.tools or ())]
        references += [reward.function for reward in component.rewards]
        suffix, sources = f" of {label}" * bool(label), component.spec.read_sources() if component.command else {}
        digests |= hash_plugins(references, suffix, {name + suffix: data for name, data in sources.items()})
    return digests
