"""The driver's handle on the ranks of the learner."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import ray
from ray.exceptions import RayError

from envs.errors import RolloutError
from rollout.cluster.actor_pool import START_TIMEOUT_SECONDS
from rollout.cluster.placement import Placement
from rollout.cluster.ray_errors import create_fatal_error, describe_error, get_root_cause
from rollout.cluster.reservation import GpuReservation
from rollout.run.directory import Run
from rollout.weight_transfer.base import UPDATE_TIMEOUT_SECONDS, Encoder, WeightsUnavailableError
from trainer import checkpoint, model_export
from trainer.data.samples import TrainingSample
from trainer.learner.actor import LearnerActor
from trainer.learner.learner import Learner, RankOutOfMemoryError
from trainer.losses.base import LossFunction
from trainer.settings import TrainSettings
from trainer.state import TrainState

_MAX_FAILURES_PER_STEP = 4

log = logging.getLogger(__name__)


class LearnerUnavailableError(WeightsUnavailableError):
    """A rank died, hung or raised an unexpected error. The other ranks cannot continue without it."""


class LearnerGroup:
    """Calls all ranks together. It is the `WeightSource` and the `StreamSource` of a training run."""

    def __init__(self, placement: Placement, settings: TrainSettings, run: Run, loss_function: LossFunction) -> None:
        """Start the ranks without waiting for them."""
        self._resources, self._run, self.loss_function = placement.learner, run, loss_function
        # An `env.timeout` that is lowered for a fast environment must not interrupt a long step.
        self._timeout = max(settings.env.timeout, START_TIMEOUT_SECONDS)
        self._settings = settings.model_copy(update={"policy": settings.policy.resolve_model_path()})
        self._reservation = GpuReservation(
            "learner", placement.learner.gpus, placement.ranks, placement.gpus, settings.node_timeout
        )
        self.actors: list[Any] = []
        self._has_started = False
        self.lock = threading.RLock()
        """Orders the trainer's calls and those for a new replica, so that all ranks run the same collective."""
        self.restart_ranks()

    @property
    def supports_tree_attention(self) -> bool:
        return self.call_on_ranks(attrgetter("model.supports_tree_attention"))

    def restart_ranks(self) -> None:
        """Replace every rank. `load_checkpoint` must be called next."""
        self._kill_actors()
        options, tag = self._resources.get_actor_options(), uuid.uuid4().hex[:8]
        with self.lock:
            self.actors = [
                LearnerActor.options(  # type: ignore[attr-defined]
                    name=f"learner rank {index} {tag}",
                    scheduling_strategy=self._reservation.get_scheduling_strategy(index),
                    **options,
                ).remote()
                for index in range(self._settings.trainer.ranks)
            ]
            self._startup_calls = [actor.import_modules.remote() for actor in self.actors]
            rendezvous = self.actors[0].open_rendezvous.remote() if len(self.actors) > 1 else None
            for index, actor in enumerate(self.actors):
                call = actor.load_model.remote(self._settings, self.loss_function, index, rendezvous)
                self._startup_calls.append(call)

    def restart_after_failure(self, error: Exception, failure_count: int) -> None:
        """Restart the ranks after `error`, or raise if `failure_count` failures without progress are too many."""
        if failure_count == _MAX_FAILURES_PER_STEP:
            message = f"The learner failed {failure_count} times without finishing a step. The last error"
            raise create_fatal_error(message, error) from error
        log.warning("Restarting the learner after a failure: %s", error)
        self.restart_ranks()

    def wait_until_loaded(self) -> None:
        try:
            self._get_results(self._startup_calls)
        except OSError as error:
            if not self._has_started:
                raise
            raise LearnerUnavailableError(describe_error(error)) from error  # Such as a new node's model download.
        self._has_started = True

    def load_checkpoint(self, state: TrainState) -> None:
        """Wait for the ranks to start, and load the checkpoint of `state` unless its step is 0."""
        self.wait_until_loaded()
        arguments = self._run.path, self._run.fencing_token, ray.get_runtime_context().get_node_id()
        self._call_actors("open_run_directory", *arguments)
        if state.step:
            self._call_with_run_directory(checkpoint.load_shard, state)

    def check_health(self) -> None:
        """Raise `LearnerUnavailableError` if a rank is dead."""
        self._get_results([actor.__ray_ready__.remote() for actor in self.actors])

    def prefetch_gradients(self, samples: Sequence[TrainingSample]) -> None:
        self.call_on_ranks(Learner.prefetch_gradients, self._share_samples(samples))

    def train_step(self, samples: Sequence[TrainingSample], token_count: int, learning_rate: float) -> dict[str, float]:
        return self.call_on_ranks(Learner.train_step, self._share_samples(samples), token_count, learning_rate)

    def compute_loss_sum(self, samples: Sequence[TrainingSample]) -> float:
        return self.call_on_ranks(Learner.compute_loss_sum, self._share_samples(samples))

    def export_weights(self, encode: Encoder) -> Iterator[ray.ObjectRef]:
        """Yield a reference to each payload of `encode`. The driver owns them, so they outlive the ranks."""
        self._call_actors("start_export", encode)
        while True:
            has_payload, payloads = zip(*(actor.export_next_payload.remote() for actor in self.actors), strict=True)
            if not self._get_results(list(has_payload))[0]:
                return
            yield payloads[0]

    def save_model(self, tokenizer: Any, name: str) -> None:
        """Write the model with `tokenizer` to the run's subdirectory `name`."""
        self._run.check_fencing_token()
        self._call_with_run_directory(model_export.save_model, tokenizer, self._run.settings.policy, name)

    def save_checkpoint(self, tokenizer: Any, state: TrainState) -> None:
        # The checkpoint marks a run as finished, so `model/` must be up to date before it is committed.
        self.save_model(tokenizer, "model")
        if (keep_count := self._settings.trainer.keep_checkpoints) > 1:
            self.save_model(tokenizer, f"{state.checkpoint_path}/model")
        shard_indices = self._call_with_run_directory(checkpoint.save_shard, state)
        self._run.check_fencing_token()
        checkpoint.commit_checkpoint(shard_indices, state, self._run.path, keep_count)

    def call_on_ranks(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(learner, *arguments)` on every rank, and return the result of rank 0."""
        return self._call_actors("call_function", function, *arguments)[0]

    def call_streamers(self, function: Callable[..., Any], *, is_transfer: bool = False) -> Any:
        """Call `function(streamer)` on every rank, and return the result of rank 0."""
        with self.lock:
            try:
                timeout = max(self._settings.env.timeout, UPDATE_TIMEOUT_SECONDS) if is_transfer else None
                return self._call_actors("call_streamer", function, timeout=timeout)[0]
            except LearnerUnavailableError:
                self._kill_actors()  # If this call was for a new replica, the trainer's next call must fail at once.
                raise

    def close(self) -> None:
        self._kill_actors()
        self._reservation.close()

    def _share_samples(self, samples: Sequence[TrainingSample]) -> Any:
        """Return `samples` as an argument that is serialized once for all ranks."""
        return ray.put(samples) if len(self.actors) > 1 else samples

    def _kill_actors(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def _call_with_run_directory(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._call_actors("call_with_run_directory", function, *arguments)

    def _call_actors(self, method: str, *arguments: Any, timeout: float | None = None) -> list[Any]:
        with self.lock:
            return self._get_results([getattr(actor, method).remote(*arguments) for actor in self.actors], timeout)

    def _get_results(self, calls: list[ray.ObjectRef], timeout: float | None = None) -> list[Any]:
        """Return the results of `calls`. Raise as soon as one fails, since the other ranks may block on it."""
        pending, results = calls, {}
        while pending:
            finished, pending = self._wait_for_any(pending, timeout or self._timeout)
            try:
                results[finished] = ray.get(finished)
            except RayError as error:
                # Invalid input or a storage error would recur on new ranks.
                if isinstance(cause := get_root_cause(error), RolloutError | OSError):
                    raise cause from None
                if isinstance(cause, RankOutOfMemoryError):
                    self._settings = self._settings.model_copy(update={"trainer": cause.settings})
                raise LearnerUnavailableError(describe_error(error)) from error
        return [results[call] for call in calls]

    def _wait_for_any(self, calls: list[ray.ObjectRef], timeout: float) -> tuple[ray.ObjectRef, list[ray.ObjectRef]]:
        """Return one of `calls` that has finished, and the others. Waiting for GPUs does not count as a timeout."""
        start_time = time.monotonic()
        while True:
            finished, pending = ray.wait(calls, timeout=1)
            if finished:
                return finished[0], pending
            if self._reservation.is_waiting(essential=True):
                start_time = time.monotonic()
            elif time.monotonic() - start_time > timeout:
                raise LearnerUnavailableError(f"a rank did not respond for {timeout:g} s")
