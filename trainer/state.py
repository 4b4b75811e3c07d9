"""The progress of a training run, as checkpoints and the journal store it."""

from dataclasses import dataclass
from typing import Any, Self

from envs.support.storage import Location

type TaskPosition = tuple[int, ...]
"""An epoch, and a task's sort key in it. The key depends only on the task's id, so adding tasks changes none.

A mixture's position has one of these for each component; see `MixtureSampler`.
"""


@dataclass(frozen=True)
class TrainState:
    """The field names are the keys of the stored record."""

    step: int = 0
    version: int = 0
    """The number of optimizer steps. A training step in which every sample is skipped takes none."""
    place: TaskPosition = (0, -1)
    """The position of the last task that was trained on."""
    ahead: tuple[TaskPosition, ...] = ()
    """The positions of the tasks that are already chosen for later steps."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(
            record["step"], record["version"], tuple(record["place"]), tuple(map(tuple, record.get("ahead", ())))
        )

    @property
    def checkpoint_path(self) -> str:
        """The directory of this state's checkpoint, relative to the run's."""
        return f"checkpoints/step-{self.step:06d}"

    def get_checkpoint_directory(self, run_directory: Location) -> Location:
        return run_directory / self.checkpoint_path
