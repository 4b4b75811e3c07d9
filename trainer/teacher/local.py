"""A teacher that the learner's ranks load, shard and run on token trees."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig

from envs.errors import InputError
from rollout.model.language_model import LanguageModel, resolve_dtype
from rollout.model.loading import locate_checkpoint, open_model
from rollout.model.quantization import find_quantization
from rollout.run.manifest import hash_weights
from rollout.settings import Dtype, PolicySettings
from rollout.types import Logprobs
from trainer.data.packing import MicroBatch
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import DistributedContext, ForwardFunction
from trainer.learner.learner import Learner
from trainer.learner.loading import load_language_model
from trainer.learner.logprobs import compute_token_logprobs
from trainer.learner.memory import EFFICIENT_TOKENS
from trainer.learner.worker_group import LearnerGroup
from trainer.teacher.base import TeacherIdentity, check_context_length, create_identity_error, create_vocabulary_error


@dataclass(frozen=True)
class LocalTeacher:
    """A description of the model. A rank loads it on first use, and so again after a restart."""

    model: str
    dtype: Dtype
    max_context: int
    vocab_size: int
    weights_digest: str | None

    runs_on_learner: ClassVar[bool] = True

    @property
    def identity(self) -> TeacherIdentity:
        return {"weights": self.weights_digest}

    def compute_logprobs(self, samples: Sequence[TrainingSample], learner: LearnerGroup) -> list[Logprobs]:
        logprobs = learner.call_on_ranks(self.compute_on_rank, samples)
        return np.split(logprobs, np.cumsum([len(sample.positions) for sample in samples])[:-1])

    def load_on_rank(self, learner: Learner) -> None:
        _load_model(self, learner.context)

    def compute_on_rank(self, learner: Learner, samples: Sequence[TrainingSample]) -> Logprobs:
        """Return the concatenated log-probabilities of `samples`. This is a collective operation."""
        context = learner.context
        model, forward = _load_model(self, context)
        max_tokens = learner.settings.micro_batch_tokens or EFFICIENT_TOKENS
        results: dict[int, Logprobs] = {}
        for batch in learner.build_micro_batches(samples, max_tokens, model):
            with _report_out_of_memory("Lower trainer.micro_batch_tokens, raise trainer.ranks"), torch.no_grad():
                parts = forward(functools.partial(_compute_batch, model, batch)).cpu()
            for sample, part in zip(batch.samples, parts.split([len(s.positions) for s in batch.samples]), strict=True):
                results[id(sample)] = part.numpy()
        logprobs = torch.from_numpy(
            np.concatenate([results.get(id(sample), np.zeros(len(sample.positions), np.float32)) for sample in samples])
        )
        if context.world_size > 1:  # All ranks but one have 0 for each token, so the sum is exact.
            dist.all_reduce(logprobs := logprobs.to(context.device))
        return logprobs.cpu().numpy()


def open_local_teacher(
    name: str, policy: PolicySettings, tokenizer: Any, max_context: int, stored: TeacherIdentity | None
) -> LocalTeacher:
    """Download and validate the model `name` as the teacher of `policy`, whose `tokenizer` is given."""
    settings = PolicySettings(model=name, max_context=max_context).resolve_model_path()
    try:
        renderer, context_length = open_model(settings)
    except InputError as error:
        raise InputError(str(error).replace("policy.model", "trainer.teacher")) from None
    if method := find_quantization(directory := locate_checkpoint(settings.model)):
        raise InputError(f"trainer.teacher: {name} is quantized ({method}). Serve it with vLLM, and give its URL.")
    teacher_ids = renderer.tokenizer.get_vocab()
    for token, token_id in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if teacher_ids.get(token) != token_id:
            received = teacher_ids.get(token, "none")
            raise create_vocabulary_error(f"the token {token!r} has the id {token_id}, but {received} in {name}")
    check_context_length(context_length, max_context)
    vocab_size = min(len(tokenizer), AutoConfig.from_pretrained(directory).get_text_config().vocab_size)
    teacher = LocalTeacher(settings.model, policy.dtype, max_context, vocab_size, _hash_model(settings.model))
    if stored and stored != teacher.identity:
        raise create_identity_error(f"{name} has other weights")
    return teacher


@functools.cache
def _load_model(teacher: LocalTeacher, context: DistributedContext) -> tuple[LanguageModel, ForwardFunction]:
    torch.cuda.empty_cache()  # The weights must not pin cached blocks of activations, which vLLM may need.
    dtype = resolve_dtype(teacher.dtype, context.device)
    with _report_out_of_memory("Use a smaller teacher, raise trainer.ranks"):
        model = load_language_model(teacher.model, teacher.max_context, str(dtype).removeprefix("torch."), context)
        if _hash_model(teacher.model) != teacher.weights_digest:
            raise create_identity_error(f"the weights in {teacher.model} were replaced while the run was active")
        for parameter in model.module.parameters():
            parameter.requires_grad_(False).data = parameter.data.to(dtype)
        return model, context.shard_model(model.module)


def _hash_model(name: str) -> str | None:
    return hash_weights(PolicySettings(model=str(locate_checkpoint(name))))


def _compute_batch(model: LanguageModel, batch: MicroBatch) -> torch.Tensor:
    return compute_token_logprobs(model, batch, batch.compute_hidden_states(model), 1.0, saves_logits=True)


@contextmanager
def _report_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(f"trainer.teacher ran out of GPU memory. {remedy}, or serve the teacher with vLLM.") from None
