"""Access to a run directory on the driver's disk from a node that does not mount it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envs.support.storage import write_file


@ray.remote(num_cpus=0)
def _call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@dataclass(frozen=True)
class RelayedPath:
    """The subset of `Path` that a rank needs. Each operation is a Ray task on the node `node_id`."""

    path: Path
    node_id: str

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def read_bytes(self) -> bytes:
        return self._call_on_node(Path.read_bytes)

    def write_bytes(self, data: bytes) -> None:
        self._call_on_node(write_file, data)

    def unlink(self, missing_ok: bool = False) -> None:
        self._call_on_node(Path.unlink, missing_ok)

    def _call_on_node(self, function: Callable[..., Any], *arguments: Any) -> Any:
        task = _call_function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(self.node_id, soft=False))
        try:
            return ray.get(task.remote(function, self.path, *arguments))
        except RayTaskError as error:
            raise error.cause from None
