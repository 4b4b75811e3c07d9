"""The reaction of training and fine-tuning to a failed learner, and to an interrupt."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from envs.support.signals import Abort
from rollout.weight_transfer.base import WeightsUnavailableError
from trainer.learner.worker_group import LearnerGroup, LearnerUnavailableError


def run_with_restarts(
    learner: LearnerGroup,
    run_steps: Callable[[], None],
    get_step: Callable[[], int],
    on_restart: Callable[[], object] = lambda: None,
) -> None:
    """Call `run_steps`. After each failure of `learner`, restart it, call `on_restart`, and call `run_steps` again.

    Failures are counted for each value of `get_step()`, and too many at one step are fatal.
    """
    failure_counts: Counter[int] = Counter()
    while True:
        try:
            return run_steps()
        except WeightsUnavailableError as error:
            failure_counts[step := get_step()] += 1
            learner.restart_after_failure(error, failure_counts[step])
            on_restart()


@contextmanager
def save_on_stop(save_checkpoint: Callable[[], None], *error_types: type[Exception]) -> Iterator[None]:
    """Call `save_checkpoint` if Ctrl-C, SIGTERM or one of `error_types` stops the block. A second Ctrl-C skips it."""
    stop_types: tuple[type[BaseException], ...] = (KeyboardInterrupt, *error_types)
    try:
        yield
    except Abort:
        raise
    except stop_types:
        with suppress(LearnerUnavailableError):  # The last checkpoint is intact, so the run stops without a restart.
            save_checkpoint()
        raise
