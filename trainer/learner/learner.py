"""The model, its optimizer, and one training step. It is given a loss function and knows no algorithm."""

import copy
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from envs.errors import RolloutError
from rollout.model import compilation, lora
from rollout.model.device_copy import copy_to_device
from rollout.model.language_model import LanguageModel
from rollout.model.state_dict import get_untied_state_dict
from rollout.model.transformers_internals import find_decoder_layers
from trainer.data.packing import MicroBatch, pack_samples, partition_samples
from trainer.data.samples import TrainingSample
from trainer.learner import memory
from trainer.learner.distributed import DistributedContext, ForwardFunction, gather_full_tensor, get_local_shard
from trainer.learner.logprobs import compute_token_logprobs
from trainer.learner.master_weights import create_master_weights
from trainer.learning_rate import get_default_learning_rate
from trainer.losses.base import LossFunction, LossInputs
from trainer.settings import TrainerSettings

_PADDING_SAMPLE = TrainingSample.from_positions(np.zeros(2, np.int32), [1], 0.0, is_on_policy=False)


class RankOutOfMemoryError(Exception):
    """One of several ranks ran out of memory. The others are blocked in a collective, so all must be restarted."""

    def __init__(self, settings: TrainerSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        """The settings for the new ranks, which need less memory."""

    def __str__(self) -> str:
        return "a rank ran out of memory"


@dataclass
class _Accumulation:
    """The samples whose gradient is in the master weights, with their metrics."""

    token_count: int
    """The divisor of the loss. It is provisional if samples are prefetched."""
    samples: list[TrainingSample] = field(default_factory=list)
    sums: list[tuple[str, Tensor]] = field(default_factory=list)
    """Each metric's sum over each micro-batch. These stay on the device, since reading one would synchronize."""
    computed_tokens: int = 0
    on_policy_tokens: int = 0
    retry_count: int = 0


class Learner:
    """One rank. With several ranks, each makes the same calls with the same arguments."""

    def __init__(
        self,
        model: LanguageModel,
        dtype: torch.dtype,
        settings: TrainerSettings,
        loss_function: LossFunction,
        temperature: float,
        context: DistributedContext = DistributedContext(),
    ) -> None:
        """Convert `model` to `dtype`, and keep a float32 master copy of its trained parameters."""
        self.model, self.settings, self.loss_function = model, settings, loss_function
        self.temperature, self.context = temperature, context
        module = model.module
        self.has_adapter = bool(lora.find_adapted_layers(module))
        self.master_weights = create_master_weights(module, dtype, context)
        """This rank's shard of each trained parameter, flattened."""
        model.uses_compilation = compilation.can_compile(context.device)
        self._reference: tuple[LanguageModel, ForwardFunction] | None = None
        if loss_function.needs_reference and not self.has_adapter:
            self._reference = (reference := copy.deepcopy(model)), context.shard_model(reference.module)
        self.forward = context.shard_model(module)
        self.trained_parameters = {
            name: parameter for name, parameter in module.named_parameters() if name in self.master_weights
        }
        self._prefetched: _Accumulation | None = None
        self._max_uncheckpointed_tokens = sys.maxsize
        """Lowered by out-of-memory errors."""
        self._masters_to_overwrite: set[Tensor] = set()
        """The master weights whose gradient is still that of the previous step."""
        for name, parameter in self.trained_parameters.items():
            master = self.master_weights[name]
            master.grad = torch.empty_like(master)
            parameter.register_post_accumulate_grad_hook(
                partial(_accumulate_master_gradient, master, self._masters_to_overwrite)
            )
        learning_rate = settings.learning_rate or get_default_learning_rate(module.num_parameters(), self.has_adapter)
        self.optimizer = torch.optim.AdamW(
            self.master_weights.values(), learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    @cached_property
    def bytes_per_token(self) -> int:
        """The activations of one trained token in eager mode. The first access overwrites the gradient."""

        def measure_bytes(length: int) -> int:
            sample = TrainingSample.from_positions(np.ones(length + 1, np.int32), range(1, length + 1), 0.0)
            [batch] = pack_samples([sample], length, self.model.supports_tree_attention)
            return memory.measure_saved_bytes(lambda: self._compute_logprobs(batch, self.model, self.forward))

        return (measure_bytes(128) - measure_bytes(64)) // 64  # The parameters cancel.

    def prefetch_gradients(self, samples: Sequence[TrainingSample]) -> None:
        """Accumulate the gradient of `samples`, as a part of the next `train_step` or `compute_gradients`."""
        self._prefetched = self._accumulate_gradients(samples, sum(len(sample.positions) for sample in samples))

    def train_step(
        self, samples: Sequence[TrainingSample], token_count: int, learning_rate: float | None = None
    ) -> dict[str, float]:
        """Take one optimizer step on `samples`, with their loss divided by `token_count`, and return its metrics.

        `learning_rate` overrides that of the settings for this step.
        """
        metrics = self.compute_gradients(samples, token_count)
        masters = self.master_weights.values()
        gradients = [master.grad for master in masters if master.grad is not None and len(master)]
        norm = self.context.all_gather_scalars(torch.nn.utils.get_total_norm(gradients).item()).norm().float()
        self.optimizer.param_groups[0]["lr"] = learning_rate = learning_rate or self.optimizer.defaults["lr"]
        if not norm.isfinite():
            raise RolloutError(
                "The gradient is not finite, so it was not applied. "
                f"Start a new run with a trainer.learning_rate below {learning_rate:g}."
            )
        if norm + 1e-6 >= self.settings.max_grad_norm:  # Otherwise, torch would multiply the gradient by 1.
            torch.nn.utils.clip_grads_with_norm_(masters, self.settings.max_grad_norm, norm)
        if not self.optimizer.state:  # Its state must not pin cached blocks of activations, which vLLM may need.
            torch.cuda.empty_cache()
        self.optimizer.step()
        self.copy_master_weights()
        return metrics | {"grad_norm": norm.item(), "learning_rate": learning_rate}

    def compute_gradients(self, samples: Sequence[TrainingSample], token_count: int) -> dict[str, float]:
        """Set the gradient of the master weights as `train_step` does, and return the metrics of the loss."""
        accumulation = self._accumulate_gradients(samples, token_count)
        scale = accumulation.token_count / max(1, token_count)
        for master in self.master_weights.values():
            assert master.grad is not None
            if master in self._masters_to_overwrite:
                master.grad.zero_()
            elif scale != 1:
                master.grad.mul_(scale)
        totals = defaultdict(float, loss=0.0, computed_tokens=accumulation.computed_tokens, logprob_diff=0.0)
        totals["on_policy_tokens"] = accumulation.on_policy_tokens
        values = torch.stack([value.double() for _, value in accumulation.sums]).tolist() if accumulation.sums else []
        for (name, _), value in zip(accumulation.sums, values, strict=True):
            totals[name] += value * {"loss": scale, "logprob_diff": 1}.get(name, 1 / max(1, token_count))
        metrics = dict(zip(totals, self.context.all_gather_scalars(*totals.values()).sum(0).tolist(), strict=True))
        diff_sum, on_policy_tokens = metrics.pop("logprob_diff"), metrics.pop("on_policy_tokens")
        metrics |= {"logprob_gap": diff_sum / on_policy_tokens} if on_policy_tokens else {}
        return metrics | ({"oom_retries": accumulation.retry_count} if accumulation.retry_count else {})

    def compute_loss_sum(self, samples: Sequence[TrainingSample]) -> float:
        """Return the sum of the token losses of `samples`, without a gradient. Call it only between steps."""
        capacity = memory.measure_token_capacity(self)
        total = torch.zeros((), dtype=torch.float64, device=self.context.device)
        with torch.no_grad():
            for batch in self.build_micro_batches(samples, self._get_max_tokens(capacity), self.model):
                token_losses, _ = self.loss_function(self._build_loss_inputs(batch, is_checkpointed=False))
                total += token_losses.double().sum() * (batch.samples[0] is not _PADDING_SAMPLE)
        return self.context.all_gather_scalars(total.item()).sum().item()

    def _get_max_tokens(self, token_capacity: int | None) -> int:
        return self.settings.micro_batch_tokens or memory.get_default_micro_batch_tokens(token_capacity)

    def _accumulate_gradients(self, samples: Sequence[TrainingSample], token_count: int) -> _Accumulation:
        """Add `samples` to the prefetched ones, or else start a gradient whose loss is divided by `token_count`.

        After an out-of-memory error, a single rank starts again with less memory use, which lasts for later steps.
        """
        accumulation, self._prefetched = self._prefetched or _Accumulation(max(1, token_count)), None
        while True:
            capacity = memory.measure_token_capacity(self)
            max_tokens = self._get_max_tokens(capacity)
            if not accumulation.samples:
                self._masters_to_overwrite.update(self.master_weights.values())
            accumulation.samples += samples
            for batch in self.build_micro_batches(samples, max_tokens, self.model, is_balanced=capacity is not None):
                is_checkpointed = self._needs_checkpointing(batch, capacity)
                try:
                    self._run_micro_batch(batch, accumulation, is_checkpointed=is_checkpointed)
                except torch.OutOfMemoryError:
                    break
            else:
                return accumulation
            self._reduce_memory_use(batch, max_tokens, is_checkpointed=is_checkpointed)
            self.model.module.zero_grad()
            gc.collect()  # A reference cycle through the traceback can hold activations.
            # A part of the failed micro-batch's gradient may be accumulated, so prefetched samples are repeated too.
            samples = accumulation.samples
            accumulation = _Accumulation(accumulation.token_count, retry_count=accumulation.retry_count + 1)

    def _needs_checkpointing(self, batch: MicroBatch, token_capacity: int | None) -> bool:
        if self.settings.recompute is not None:
            return self.settings.recompute
        if token_capacity is None:
            token_capacity = sys.maxsize if self.context.world_size == 1 else 0
        return batch.input_count > min(token_capacity, self._max_uncheckpointed_tokens)

    def _reduce_memory_use(self, batch: MicroBatch, max_tokens: int, *, is_checkpointed: bool) -> None:
        """Halve `max_tokens` if that makes the failed `batch` much smaller, or else checkpoint its size, or raise."""
        halved_tokens = min(max_tokens, batch.input_count) // 2 if len(batch.samples) > 1 else 0
        can_checkpoint = self.settings.recompute is None and not is_checkpointed
        is_mostly_prefix = batch.input_count > 2 * max_tokens
        if halved_tokens and not (can_checkpoint and is_mostly_prefix):
            self.settings = restart_settings = self.settings.model_copy(update={"micro_batch_tokens": halved_tokens})
        elif can_checkpoint:
            self._max_uncheckpointed_tokens = batch.input_count * 3 // 4
            restart_settings = self.settings.model_copy(update={"recompute": True})
        else:
            remedies = ("" if is_checkpointed else "trainer.recompute, ") + "more trainer.ranks"
            raise RolloutError(
                f"The learner ran out of memory on a sequence of up to {batch.input_count} tokens. "
                f"Use {remedies}{'' if self.has_adapter else ', policy.lora_rank'} or a lower policy.max_context."
            )
        if self.context.world_size > 1:
            raise RankOutOfMemoryError(restart_settings)

    def _run_micro_batch(self, batch: MicroBatch, accumulation: _Accumulation, *, is_checkpointed: bool) -> None:
        """Add the gradient and the metrics of `batch` to `accumulation`, without synchronizing with the device."""
        is_padding, to_device = batch.samples[0] is _PADDING_SAMPLE, partial(copy_to_device, device=self.context.device)
        inputs = self._build_loss_inputs(batch, is_checkpointed=is_checkpointed)
        token_losses, token_metrics = self.loss_function(inputs)
        loss = token_losses.sum() * (0.0 if is_padding else 1 / accumulation.token_count)
        (loss * self.context.world_size).backward()  # FSDP averages the gradients of the ranks.
        on_policy = np.flatnonzero(np.repeat([sample.is_on_policy for sample in batch.samples], inputs.sample_lengths))
        diffs = (inputs.logprobs.detach() - inputs.sampler_logprobs)[to_device(on_policy)]
        accumulation.sums += [("loss", loss.detach()), ("logprob_diff", diffs.abs().sum())]
        accumulation.sums += [
            (name, values.detach().sum() * (not is_padding)) for name, values in token_metrics.items()
        ]
        accumulation.computed_tokens += 0 if is_padding else batch.input_count
        accumulation.on_policy_tokens += len(on_policy)

    def copy_master_weights(self) -> None:
        """Copy the master weights into the model's parameters."""
        for name, parameter in self.trained_parameters.items():
            shard = get_local_shard(parameter)
            shard.copy_(self.master_weights[name].view(shard.shape))

    def gather_policy_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the adapter's tensors, or else the model's, gathered from all ranks one at a time."""
        if self.has_adapter:
            state = lora.select_adapter_tensors(self.trained_parameters.items())
        else:
            state = get_untied_state_dict(self.model.module)
        return ((name, gather_full_tensor(tensor)) for name, tensor in state.items())

    def build_micro_batches(
        self, samples: Sequence[TrainingSample], max_tokens: int, model: LanguageModel, *, is_balanced: bool = False
    ) -> Iterable[MicroBatch]:
        """Return this rank's micro-batches of `samples` for `model`, padded to the largest count of any rank."""
        use_trees, world_size = model.supports_tree_attention, self.context.world_size
        local_samples = partition_samples(samples, world_size, use_trees)[self.context.rank]
        lazy_batches = pack_samples(local_samples, max_tokens, use_trees, is_balanced=is_balanced)
        if world_size == 1:
            return lazy_batches  # Each is built while the device computes the previous one.
        batches = list(lazy_batches)
        padding_count = int(self.context.all_gather_scalars(len(batches)).max()) - len(batches)
        return batches + list(pack_samples([_PADDING_SAMPLE], max_tokens, use_trees)) * padding_count

    def _build_loss_inputs(self, batch: MicroBatch, *, is_checkpointed: bool) -> LossInputs:
        reference_logprobs = self._compute_reference_logprobs(batch) if self.loss_function.needs_reference else None
        logprobs = self._compute_logprobs(batch, self.model, self.forward, is_checkpointed=is_checkpointed)
        sampler_logprobs = copy_to_device(batch.gather_trained("sampler_logprobs"), self.context.device)
        advantages = copy_to_device(batch.gather_trained("advantages"), self.context.device)
        sample_lengths = [len(sample.positions) for sample in batch.samples]
        return LossInputs(logprobs, sampler_logprobs, advantages, sample_lengths, reference_logprobs)

    def _compute_logprobs(
        self, batch: MicroBatch, model: LanguageModel, forward: ForwardFunction, *, is_checkpointed: bool = False
    ) -> Tensor:
        is_compiled = model.uses_compilation and batch.input_count >= compilation.MIN_COMPILED_TOKENS
        options = {"is_compiled": is_compiled, "saves_logits": self.context.device != "cpu" and not is_checkpointed}
        layers = find_decoder_layers(model.module)
        with compilation.wrap_layers(layers, is_compiled=is_compiled, is_checkpointed=is_checkpointed):
            return forward(
                lambda: compute_token_logprobs(
                    model, batch, batch.compute_hidden_states(model), self.temperature, **options
                )
            )

    @torch.no_grad()
    def _compute_reference_logprobs(self, batch: MicroBatch) -> Tensor:
        if self._reference:
            return self._compute_logprobs(batch, *self._reference)
        with lora.disable_adapter(self.model.module):
            return self._compute_logprobs(batch, self.model, self.forward)


def _accumulate_master_gradient(master: Tensor, masters_to_overwrite: set[Tensor], parameter: Tensor) -> None:
    """Accumulate the gradient of `parameter` into that of `master` in float32, and free it at once."""
    assert master.grad is not None and parameter.grad is not None
    # Each chunk is converted before it is added, so on a CPU it should fit in the cache.
    chunk_size = 2**20 if master.is_cpu else 2**30
    chunks = get_local_shard(parameter.grad).flatten().split(chunk_size)
    for total, chunk in zip(master.grad.split(chunk_size), chunks, strict=True):
        (total.copy_ if master in masters_to_overwrite else total.add_)(chunk)
    masters_to_overwrite.discard(master)
    parameter.grad = None
