"""The errors that are shown to a user as one message, with no traceback."""

from collections.abc import Mapping, Sequence
from typing import Any


class RolloutError(Exception):
    """A failure that its message fully describes."""


class InputError(RolloutError):
    """An invalid setting, file or name, which the user must correct."""


class EpisodeError(RolloutError):
    """A failure of one episode that an immediate retry would not fix. The run can continue without the episode."""

    def __init__(self, message: str, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable
        """Whether the cause may be transient."""


class AgentCrashError(EpisodeError):
    """An agent's failure, with the tail of its log. It is retryable, so that an agent that always fails stops a run."""

    def __init__(self, message: str, is_model_fault: bool = False) -> None:
        super().__init__(message, retryable=True)
        self.is_model_fault = is_model_fault


class EpisodeRestartError(RolloutError):
    """A failure of an environment's episode state that the policy did not cause. The episode is restarted."""


class CostLimitError(RolloutError):
    """The error of a run that has reached its cost limit."""


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Return the first three of pydantic's `errors` as one line."""
    paths = (".".join(map(str, error["loc"]))[:120] for error in errors[:3])
    reasons = (error["msg"].removeprefix("Value error, ") for error in errors[:3])
    return "; ".join(f"{path}: {reason}" if path else reason for path, reason in zip(paths, reasons, strict=True))
