"""Reading a dump. It is safe during a run, because a shard is written atomically and never modified."""

import re
from collections.abc import Iterator

import orjson

from envs.errors import InputError
from envs.support.storage import Location, PathOrUri, list_directory, resolve_location
from rollout.dump.schema import Row
from rollout.run.manifest import read_manifest

_SHARD_NAME = re.compile(r"part-(\d+)\.\w+")


def read_rows(directory: PathOrUri) -> Iterator[Row]:
    """Return an iterator over the rows of the run in `directory`, a path or URI, in commit order."""
    read_manifest(location := resolve_location(directory))
    return (row for shard in list_shards(location).values() for row in read_shard(shard))


def read_splits(directory: Location) -> dict[str, str]:
    """Return the split in each task's last row, by task id. The result is empty if `directory` has no dump."""
    records = (row["metadata"] for shard in list_shards(directory).values() for row in read_shard(shard))
    return {metadata["task_id"]: metadata.get("split", "train") for metadata in records}


def list_shards(directory: Location, kind: str = "data") -> dict[int, Location]:
    """Return the shards in the subdirectory `kind` (`data` or `tokens`) of `directory`, by ascending number."""
    paths = list_directory(directory / kind)
    shards = {int(match[1]): path for path in paths if (match := _SHARD_NAME.fullmatch(path.name))}
    return dict(sorted(shards.items()))


def read_shard(path: Location) -> Iterator[Row]:
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                row = orjson.loads(line)
                is_valid = row.keys() - Row.__optional_keys__ == Row.__required_keys__
            except (orjson.JSONDecodeError, AttributeError):
                is_valid = False
            if not is_valid:
                raise InputError(f"{path}:{line_number}: invalid row. The shard was modified after it was written.")
            yield row
