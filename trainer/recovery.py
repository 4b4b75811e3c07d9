"""Saving checkpoints, and restarting a failed learner from the last one by replaying the journal.

`rollout/cluster/actor_pool.py` replaces failed env workers and policy replicas, without involving the trainer.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from envs.errors import CostLimitError
from envs.support.signals import defer_interrupts
from rollout.types import Group
from trainer.data.task_priorities import TaskPriorities
from trainer.monitors import ZeroAdvantageError
from trainer.restarts import run_with_restarts, save_on_stop
from trainer.startup import TrainingComponents
from trainer.weight_verification import verify_weight_sync

type ReplayFunction = Callable[[Sequence[Group], float], None]

log = logging.getLogger(__name__)


def run_with_recovery(
    components: TrainingComponents, run_steps: Callable[[], None], replay_step: ReplayFunction
) -> None:
    """Call `run_steps`, and again with a new learner after each learner failure. Sampling continues meanwhile.

    `replay_step` repeats the update of a step that was committed after the last checkpoint, given its groups and
    its learning rate.
    """
    journal, service, learner = components.journal, components.service, components.learner
    is_verified = False

    def restore_and_run() -> None:
        nonlocal is_verified
        replay_journal(components, replay_step)
        if is_verified:  # Episodes are running, and must never sample from the verification's perturbed weights.
            service.sync_weights(learner, journal.state.version)
        else:
            verify_weight_sync(service, learner, journal.state.version)
            is_verified = True
            if not learner.supports_tree_attention:
                log.info("This model does not support token trees, so each episode recomputes its prompt")
        with save_on_stop(partial(save_checkpoint, components), ZeroAdvantageError, CostLimitError):
            run_steps()

    run_with_restarts(learner, restore_and_run, lambda: journal.state.step)


def replay_journal(components: TrainingComponents, replay_step: ReplayFunction) -> None:
    """Restore the learner and the task priorities from the checkpoint, and replay each step committed since."""
    journal = components.journal
    saved_state = journal.saved_state
    components.learner.load_checkpoint(saved_state)
    components.task_sampler.priorities = TaskPriorities.from_checkpoint(
        saved_state.get_checkpoint_directory(components.path)
    )
    if steps := range(saved_state.step + 1, journal.state.step + 1):
        log.info("Replaying %d step(s) from the journal", len(steps))
    # The settings may have changed since. A step that took no optimizer step has no learning rate.
    learning_rates = {metrics["step"]: metrics.get("learning_rate", 0.0) for metrics in journal.read_metrics()}
    for step in steps:
        replay_step(journal.read_groups(step), learning_rates[step])


def save_checkpoint(components: TrainingComponents) -> None:
    """Save the state of the last committed step, unless it is saved, and truncate the journal."""
    state = components.journal.state
    if state != components.journal.saved_state:
        with defer_interrupts():
            components.task_sampler.priorities.write_checkpoint(state.get_checkpoint_directory(components.path))
            components.learner.save_checkpoint(components.service.runner.tokenizer, state)
            components.journal.mark_saved()
