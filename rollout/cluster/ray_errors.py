"""Conversion of Ray's exceptions to the causes that are shown to the user."""

from ray.exceptions import RayActorError, RayTaskError

from envs.errors import RolloutError
from rollout.cluster.connection import get_log_directory


def get_root_cause(error: BaseException) -> BaseException:
    """Return the exception that the actor raised if `error` wraps one, or else `error`."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def create_fatal_error(summary: str, cause: object) -> RolloutError:
    return RolloutError(f"{summary}: {cause}\nRay's logs are in {get_log_directory()}")


def describe_error(error: BaseException) -> str:
    cause = get_root_cause(error)
    if isinstance(cause, RayActorError):
        detail = str(cause).strip().splitlines()[-1].strip()
        # For a killed or crashed process, Ray's message is long and has no information about the cause.
        return "its process was killed or crashed" if "connection error" in detail else f"its process died. {detail}"
    return str(cause) if isinstance(cause, RolloutError) else f"{type(cause).__name__}: {cause}"
