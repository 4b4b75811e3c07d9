"""One location given to `rollout view`, with the indexes of its episodes and of its evaluations."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from envs.errors import InputError
from envs.support.storage import Location, list_directory
from rollout.run.manifest import read_environments, read_manifest
from rollout_cli.viewer.index import EpisodeIndex


class IndexedDump:
    def __init__(self, location: Location) -> None:
        """Index the dump at `location`. Raise InputError if it has neither a manifest nor a valid row."""
        if not location.exists():
            raise InputError(f"{location}: no such file or directory.")
        self.location = location = location.resolve() if isinstance(location, Path) else location
        self.manifest = read_optional_manifest(location)
        self.is_training = self.manifest.get("command") == "train"
        self.has_curves = self.manifest.get("command") in ("train", "sft")
        self._indexes: dict[str, EpisodeIndex] = {}
        if not (index := self.get_index("")).run_query("select 1 from episodes limit 1") and not self.manifest:
            errors = index.run_query("select message from parse_errors limit 1")
            cause = errors[0]["message"] if errors else "Rows are read from .jsonl files, in data/ if that exists."
            raise InputError(f"{location} has no run.json, and no row with `messages`. {cause}")

    def list_sources(self) -> list[str]:
        return [directory.name for directory in list_directory(self.location / "eval")] if self.manifest else []

    def get_location(self, source: str) -> Location:
        """Return the location of the evaluation `source`, or of the run itself if `source` is empty."""
        if source and source not in self.list_sources():
            raise HTTPException(404, f"source must be the name of one of the run's evaluations, got {source!r:.60}.")
        return self.location / "eval" / source if source else self.location

    def get_index(self, source: str) -> EpisodeIndex:
        """Return the updated index of `get_location(source)`."""
        if source not in self._indexes:
            location = self.get_location(source)
            manifest = read_optional_manifest(self.location)  # A resumed run may have gained labels.
            environments = read_environments(manifest) if manifest else {}
            self._indexes[source] = EpisodeIndex(
                location,
                has_steps=self.is_training and not source,
                labels_without_attempts=[label for label, env in environments.items() if not env.spec.has_attempts],
            )
        (index := self._indexes[source]).update_from_files()
        return index


def read_optional_manifest(location: Location) -> dict[str, Any]:
    """Return the manifest at `location`, or an empty dict for a third-party dump."""
    with suppress(InputError):
        return read_manifest(location)
    return {}
