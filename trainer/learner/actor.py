"""One rank of the learner as a Ray actor."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from rollout.cluster.actor_pool import START_TIMEOUT_SECONDS
from rollout.cluster.connection import get_log_directory
from rollout.cluster.placement import get_actor_device
from rollout.cluster.rendezvous import StoreAddress, create_store
from rollout.run.directory import has_fencing_token
from rollout.runtime import disable_gc_for_imports, limit_loading_threads
from rollout.weight_transfer.base import Encoder
from trainer.learner.relayed_path import RelayedPath
from trainer.settings import TrainSettings

if TYPE_CHECKING:
    from rollout.weight_transfer.streamer import WeightStreamer
    from trainer.losses.base import LossFunction

_END = object()


@ray.remote(enable_task_events=False)
class LearnerActor:
    def import_modules(self) -> None:
        """Import torch and `transformers` quickly. Otherwise, unpickling an argument would import them."""
        with disable_gc_for_imports():
            import trainer.learner.loading  # noqa: F401

    def open_rendezvous(self) -> StoreAddress:
        """Return the address at which all ranks form their process group."""
        host, path = ray.util.get_node_ip_address(), f"{get_log_directory()}/ranks-{uuid.uuid4().hex}"
        self._store, address = create_store(host, path, START_TIMEOUT_SECONDS)
        return address

    def load_model(
        self, settings: TrainSettings, loss_function: LossFunction, index: int, rendezvous: StoreAddress | None
    ) -> None:
        """Join the other ranks at `rendezvous` as rank `index`, and load the model."""
        from rollout.weight_transfer.streamer import WeightStreamer
        from trainer.learner.distributed import DistributedContext, join_process_group
        from trainer.learner.loading import load_learner

        context = DistributedContext(get_actor_device(), index, settings.trainer.ranks)
        if rendezvous:
            join_process_group(context, ray.util.get_node_ip_address(), rendezvous, START_TIMEOUT_SECONDS)
        with limit_loading_threads():
            self._learner = load_learner(settings, loss_function, context)
        self._streamer = WeightStreamer(
            self._learner.gather_policy_weights, settings.policy.model, context.device, index
        )
        self._learner.optimizer.register_step_pre_hook(lambda *_: setattr(self._streamer, "version", None))

    def open_run_directory(self, directory: Any, fencing_token: bytes, driver_node_id: str) -> None:
        """Use `directory` directly if it holds `fencing_token` on this node, and else through the driver's node."""
        is_shared = not isinstance(directory, Path) or has_fencing_token(directory, fencing_token)
        self._run_directory = directory if is_shared else RelayedPath(directory, driver_node_id)

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._learner, *arguments)

    def call_with_run_directory(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self._learner, *arguments, self._run_directory)

    def call_streamer(self, function: Callable[[WeightStreamer], Any]) -> Any:
        return function(self._streamer)

    def start_export(self, encode: Encoder) -> None:
        self._payloads = encode(self._learner.gather_policy_weights())

    @ray.method(num_returns=2)
    def export_next_payload(self) -> tuple[bool, Any]:
        """Return whether there is another payload, and on rank 0 that payload. All ranks take part in gathering it."""
        if (payload := next(self._payloads, _END)) is _END:
            return False, None
        return True, None if self._learner.context.rank else payload
