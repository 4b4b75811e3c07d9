"""Time weight syncs while the policy samples. The last line of output is JSON, with the medians.

An actor that holds only the bfloat16 weights replaces the learner, which needs 18 bytes per parameter: too much for the
larger model on a small machine. The rest of the transfer is the same as in training.
"""

import argparse
import json
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from rollout.bench.sweep import compute_medians
from rollout.cluster.connection import connect_to_ray
from rollout.cluster.placement import Placement, get_actor_device, place_actors
from rollout.model import lora
from rollout.model.state_dict import get_untied_state_dict
from rollout.service import RolloutService
from rollout.settings import PolicySettings, RolloutSettings
from rollout.weight_transfer.base import Encoder
from rollout.weight_transfer.streamer import WeightStreamer

LARGE_MODEL_CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
"""The shapes of Qwen2.5-1.5B."""


@ray.remote(num_cpus=0, max_calls=1)
def save_large_model(directory: str) -> None:
    AutoModelForCausalLM.from_config(Qwen2Config(**LARGE_MODEL_CONFIG), dtype=torch.bfloat16).save_pretrained(directory)
    AutoTokenizer.from_pretrained(PolicySettings().model).save_pretrained(directory)


@ray.remote(num_cpus=0)
class WeightHolder:
    def __init__(self, policy: PolicySettings) -> None:
        module = AutoModelForCausalLM.from_pretrained(policy.model, dtype=torch.bfloat16)
        if policy.lora_rank:
            lora.add_adapter(module, policy)
        self._state = (lora.get_adapter_state if policy.lora_rank else get_untied_state_dict)(
            module.to(device := get_actor_device())
        )
        self._streamer = WeightStreamer(self._state.items, policy.model, device)

    def call_streamer(self, function: Callable[[WeightStreamer], Any]) -> Any:
        return function(self._streamer)

    def encode_weights(self, encode: Encoder) -> Iterator[Any]:
        yield from encode(self._state.items())


class ActorWeightSource:
    def __init__(self, policy: PolicySettings, placement: Placement) -> None:
        self._actor = WeightHolder.options(**placement.learner.get_actor_options()).remote(policy)  # type: ignore[attr-defined]
        self.lock = threading.RLock()

    def call_streamers(self, function: Callable[[WeightStreamer], Any], *, is_transfer: bool = False) -> Any:
        return ray.get(self._actor.call_streamer.remote(function))

    def export_weights(self, encode: Encoder) -> Iterator[ray.ObjectRef]:
        return self._actor.encode_weights.remote(encode)


def time_weight_syncs(policy: PolicySettings, update_count: int) -> Iterator[dict[str, float]]:
    settings = RolloutSettings(policy=policy, group_size=4)
    placement = place_actors(policy, ranks=1)
    with RolloutService(settings.model_copy(update={"concurrency": 4}), placement=placement) as service:
        source = ActorWeightSource(policy, placement)
        service.submit(settings.env.load_tasks() * 100)
        for version in range(1, update_count + 2):
            time.sleep(1)
            service.dispatcher.take_results(
                1, timeout=0
            )  # Frees capacity for the next group, so that the policy is never idle.
            time.sleep(1)
            start_time = time.monotonic()
            stats = service.sync_weights(source, version)
            yield {
                "sync_seconds": time.monotonic() - start_time,
                "bytes": stats.bytes,
                "pause_seconds": stats.pause_seconds,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="embedded", choices=["embedded", "vllm"])
    parser.add_argument("--large", action="store_true", help="a randomly initialized model of 1.5B parameters")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--updates", type=int, default=7, help="the number of timed syncs, after one warm-up")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    for name in ("rollout.service", "rollout.weight_transfer"):  # They log the duration of each phase.
        logging.getLogger(name).setLevel(logging.DEBUG)
    with connect_to_ray(), tempfile.TemporaryDirectory() as directory:
        if options.large:
            ray.get(save_large_model.remote(directory))
        model = directory if options.large else PolicySettings().model
        policy = PolicySettings(model=model, backend=options.backend, dtype="bfloat16", lora_rank=options.lora_rank)
        _, *timings = time_weight_syncs(policy, options.updates)
    results = {name: round(value, 3) for name, value in compute_medians(timings).items()}
    print(json.dumps(results | {"longest_pause_seconds": round(max(row["pause_seconds"] for row in timings), 3)}))


if __name__ == "__main__":
    main()
