"""The request and response models of the Quant Desk server. No response has a field for a gold or a grader."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from pydantic.json_schema import SkipJsonSchema


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)


class Action(StrictModel):
    model_config = ConfigDict(extra="forbid")

    answer: str
    """Only the value asked for, with no units or other text."""
    # OpenEnv's typed clients always send this. The schema omits it, since the schema is model input.
    metadata: SkipJsonSchema[dict[str, Any] | None] = None


class Observation(StrictModel):
    prompt: str | None = None
    """The task's prompt. Only after a reset."""
    feedback: str | None = None
    """The feedback on the attempt. Only after a step that leaves another attempt."""


class ObservationResponse(StrictModel):
    observation: Observation
    reward: float | None
    """The attempt's score, or on the last step the episode's best. Null after a reset."""
    done: bool
    metadata: dict[str, str] | None = None
    """The `task_id`. Only after a reset."""


class State(StrictModel):
    episode_id: str | None = None
    step_count: int = 0
    task_id: str | None = None
    done: bool = False


class TaskSelector(StrictModel):
    """The task to run. The first of `task_id`, `index` and `seed` that is set selects it."""

    task_id: str | None = None
    index: NonNegativeInt | None = None
    """An index into the tasks."""
    seed: NonNegativeInt | None = None
    """An index modulo the number of tasks."""
    split: str | None = None
    """The split to which `index` and `seed` refer."""


class ResetRequest(TaskSelector):
    episode_id: Annotated[str, Field(max_length=255)] | None = None


class StepRequest(TaskSelector):
    action: Action


class TaskEntry(StrictModel):
    task_id: str
    split: str
    domain: str
    difficulty: str
    prompt: str


class SplitRequest(StrictModel):
    split: str


class TaskIndexRequest(SplitRequest):
    index: int


class TaskRangeRequest(SplitRequest):
    start: int | None = None
    stop: int | None = None


class RpcRequest(StrictModel):
    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | None = None
