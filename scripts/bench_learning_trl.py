"""The `trl` arm of `bench_learning.py`, which runs this in its own process. The last line of output is the curve.

TRL takes the uniform arm's batch, with one attempt. Its weights are evaluated as ours are, on the embedded engine.
"""

import asyncio
import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench_trl import build_config
from datasets import Dataset
from learning_curves import MAX_TOKENS, CurveRecorder, FinishedError
from suites import SUITES
from transformers import TrainerCallback
from trl import GRPOTrainer

from envs.messages import encode_message
from envs.quant_desk import SYSTEM_PROMPT, score_completion
from rollout.model.loading import open_model
from rollout.model.state_dict import get_untied_state_dict
from rollout.policy.base import PolicySpec
from rollout.policy.embedded import EmbeddedPolicy
from rollout.settings import RolloutSettings
from rollout.types import Completion, Request
from rollout.weight_transfer.buckets import BucketReceiver, encode_buckets

GROUP_SIZE, GROUPS_PER_STEP = 8, 4


class CurveCallback(TrainerCallback):
    def __init__(self, recorder: CurveRecorder, spec: PolicySpec) -> None:
        self._recorder, self._renderer, self._policy = recorder, spec.renderer, EmbeddedPolicy(spec)
        self._start_time = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start_time = time.monotonic()

    def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
        async def generate(requests: list[Request]) -> list[Completion]:
            version, state = self._policy.version + 1, get_untied_state_dict(model)
            await self._policy.update_weights(BucketReceiver(version, list(encode_buckets(state.items(), version))))
            return await asyncio.gather(*map(self._policy.generate, requests))

        seconds = time.monotonic() - self._start_time
        self._recorder.record_step(seconds, self._renderer, lambda requests: asyncio.run(generate(requests)))
        self._start_time = time.monotonic()


def train_with_trl(recorder: CurveRecorder, seed: int, learning_rate: float, directory: Path) -> None:
    tasks, settings = recorder.suite.training_tasks, RolloutSettings()
    policy = settings.policy.resolve_model_path()

    def score_completions(completions: list[Any], index: list[int], **_: Any) -> list[float]:
        return [score_completion(tasks[n], turns[0]["content"]) for n, turns in zip(index, completions, strict=True)]

    rows = [
        {"index": n, "prompt": [encode_message(item, "request") for item in task.build_prompt_messages(SYSTEM_PROMPT)]}
        for n, task in enumerate(tasks)
    ]
    config = build_config(
        directory,
        "cpu",
        episode_count=GROUP_SIZE * GROUPS_PER_STEP,
        micro_batch_size=GROUP_SIZE,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        temperature=settings.sampling.temperature,
        seed=seed,
    )
    callback = CurveCallback(recorder, PolicySpec(policy, settings.sampling, open_model(policy)[0]))
    with suppress(FinishedError):
        GRPOTrainer(policy.model, score_completions, config, Dataset.from_list(rows), callbacks=[callback]).train()


def main(suite: str, seed: str, every: str, max_seconds: str, learning_rate: str) -> None:
    recorder = CurveRecorder(SUITES[suite](int(seed)), int(every), float(max_seconds))
    with tempfile.TemporaryDirectory() as directory:
        train_with_trl(recorder, int(seed), float(learning_rate), Path(directory))
    print(json.dumps(recorder.curve))


if __name__ == "__main__":
    main(*sys.argv[1:])
