"""Sharded checkpoints, which can be loaded by a different number of ranks than wrote them.

A checkpoint is `checkpoints/step-N/`: each rank's shards of the flattened tensors in files of bounded size, and
`state.json`, which is written last, lists those files and marks the checkpoint as complete.
"""

import json
from collections import Counter
from dataclasses import asdict

import safetensors.torch
import torch
from safetensors import SafetensorError

from envs.errors import InputError
from envs.support.storage import Location, list_directory, remove_directory, report_corruption, write_file
from rollout.weight_transfer.buckets import split_into_buckets
from trainer.learner.learner import Learner
from trainer.state import TrainState

MAX_FILE_BYTES = 128 * 2**20
_STATE_FILE = "state.json"
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")

type ShardIndex = dict[str, dict[str, tuple[int, int]]]
"""For each file name, the range of elements that the file holds of each tensor."""


def read_latest_state(run_directory: Location) -> TrainState:
    """Return the state of the newest complete checkpoint in `run_directory`, or else the initial state."""
    states = [TrainState()]
    for directory in _list_checkpoints(run_directory):
        if (path := directory / _STATE_FILE).exists():
            with report_corruption(path):
                states.append(TrainState.from_record(json.loads(path.read_bytes())))
    return max(states, key=lambda state: state.step)


def save_shard(learner: Learner, state: TrainState, run_directory: Location) -> ShardIndex:
    """Write the shard of `learner`'s rank to the checkpoint of `state`, and return the index of its files."""
    directory, (tensors, offsets) = state.get_checkpoint_directory(run_directory), _get_local_tensors(learner)
    index: ShardIndex = {}
    for number, bucket in enumerate(split_into_buckets(tensors.items(), MAX_FILE_BYTES)):
        name = f"rank-{learner.context.rank}-of-{learner.context.world_size}-{number}.safetensors"
        write_file(directory / name, safetensors.torch.save({key: values for key, _, _, values in bucket}))
        index[name] = {key: (first := offsets[key] + start, first + len(values)) for key, _, start, values in bucket}
    return index


def commit_checkpoint(
    shard_indices: list[ShardIndex], state: TrainState, run_directory: Location, keep_count: int = 1
) -> None:
    """Mark the checkpoint of `state`, whose files `shard_indices` list, as complete.

    Delete all checkpoints except the newest `keep_count` complete ones.
    """
    directory = state.get_checkpoint_directory(run_directory)
    files = {name: ranges for index in shard_indices for name, ranges in index.items()}
    write_file(directory / _STATE_FILE, json.dumps(asdict(state) | {"files": files}).encode())
    directories = sorted(_list_checkpoints(run_directory), key=lambda path: (len(path.name), path.name))
    kept_names = [path.name for path in directories if (path / _STATE_FILE).exists()][-keep_count:]
    for other_directory in directories:
        if other_directory.name not in kept_names:
            (other_directory / _STATE_FILE).unlink(missing_ok=True)
            remove_directory(other_directory)


def load_shard(learner: Learner, state: TrainState, run_directory: Location) -> None:
    """Restore `learner` from the checkpoint of `state`, reading only the files that overlap its rank's shard."""
    for master in learner.master_weights.values() if state.version else ():
        moments = {name: torch.zeros_like(master) for name in _ADAM_MOMENTS}
        learner.optimizer.state[master] = {"step": torch.tensor(float(state.version), device=master.device)} | moments
    directory, (tensors, offsets) = state.get_checkpoint_directory(run_directory), _get_local_tensors(learner)
    missing_counts = Counter({key: len(tensor) for key, tensor in tensors.items()})
    path = directory / _STATE_FILE
    try:
        for name, ranges in json.loads(path.read_bytes())["files"].items():
            path, stored_tensors = directory / name, None
            for stored_key, (start, stop) in ranges.items():
                # Earlier releases stored Qwen3.5 without this prefix, and tensors that are no longer trained.
                key = stored_key if stored_key in offsets else stored_key.replace("/model.", "/model.language_model.")
                if key not in offsets:
                    continue
                offset = offsets[key]
                if (first := max(start, offset)) < (last := min(stop, offset + len(tensors[key]))):
                    stored_tensors = stored_tensors or safetensors.torch.load(path.read_bytes())
                    values = stored_tensors[stored_key][first - start : last - start]
                    tensors[key][first - offset : last - offset] = values
                    missing_counts[key] -= last - first
    except (SafetensorError, FileNotFoundError, KeyError, ValueError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error
    for key, count in (+missing_counts).items():
        raise InputError(f"{directory} is corrupt: {count} element(s) of {key} are missing.")
    learner.copy_master_weights()


def _get_local_tensors(learner: Learner) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """Return the shards of `learner`'s master weights and AdamW moments, and their offsets in the full tensors."""
    tensors, offsets = {}, {}
    for name, master in learner.master_weights.items():
        offset = learner.context.get_shard_slice(learner.trained_parameters[name].shape).start
        for kind, tensor in {"master": master, **learner.optimizer.state.get(master, {})}.items():
            if kind != "step":  # AdamW's step count equals `TrainState.version`.
                tensors[f"{kind}/{name}"], offsets[f"{kind}/{name}"] = tensor, offset
    return tensors, offsets


def _list_checkpoints(run_directory: Location) -> list[Location]:
    return [path for path in list_directory(run_directory / "checkpoints") if path.name.startswith("step-")]
