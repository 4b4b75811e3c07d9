"""Token sampling from logits. Shapes: R distinct rows, N sequences, V vocabulary."""

import math

import torch
from torch import Tensor

from rollout.settings import SamplingSettings


def sample_tokens(
    logits_RV: Tensor, rows: list[int], uniforms: list[float], settings: SamplingSettings
) -> tuple[list[int], list[float]]:
    """Return each sequence's token and log-probability, given its entry in `rows` and in `uniforms`, from [0, 1)."""
    rows_N = torch.tensor(rows, device=logits_RV.device)
    logits_RV = logits_RV.float()
    if settings.temperature not in (0, 1):
        logits_RV = logits_RV / settings.temperature
    if settings.temperature == 0:
        probs_RV = logits_RV.softmax(-1)
        tokens_N = logits_RV.argmax(-1)[rows_N]
    else:
        probs_RV = _apply_top_k_top_p(logits_RV, settings).softmax(-1)
        tokens_N = _invert_cdf(probs_RV, rows_N, torch.tensor(uniforms, dtype=torch.float64, device=rows_N.device))
    return tokens_N.tolist(), probs_RV[rows_N, tokens_N].log().tolist()


def sample_at_temperatures(
    logits_RV: Tensor,
    rows: list[int],
    uniforms: list[float],
    temperatures: list[float | None],
    settings: SamplingSettings,
) -> list[tuple[int, float]]:
    """Return each sequence's token and log-probability at its entry in `temperatures`. None is the default."""
    samples: dict[int, tuple[int, float]] = {}
    for temperature in set(temperatures):
        indices = [index for index, value in enumerate(temperatures) if value == temperature]
        sampling = settings if temperature is None else settings.replace_value("temperature", temperature)
        tokens, logprobs = sample_tokens(
            logits_RV, [rows[i] for i in indices], [uniforms[i] for i in indices], sampling
        )
        samples.update(zip(indices, zip(tokens, logprobs, strict=True), strict=True))
    return [samples[index] for index in range(len(rows))]


def _apply_top_k_top_p(logits_RV: Tensor, settings: SamplingSettings) -> Tensor:
    if settings.top_k is None and settings.top_p == 1:
        return logits_RV
    top_logits, tokens = logits_RV.topk(min(settings.top_k or logits_RV.shape[1], logits_RV.shape[1]))
    probs = top_logits.softmax(-1)
    top_logits = top_logits.masked_fill(probs.cumsum(-1) - probs >= settings.top_p, -math.inf)
    return torch.full_like(logits_RV, -math.inf).scatter_(-1, tokens, top_logits)


def _invert_cdf(probs_RV: Tensor, rows_N: Tensor, uniforms_N: Tensor) -> Tensor:
    """Return the tokens at `uniforms_N` of the CDFs. Two stages avoid a cumulative sum over the full vocabulary."""
    width = math.gcd(probs_RV.shape[1], 256)
    chunks = probs_RV.unflatten(1, (-1, width))
    chunk_N, offsets_N = _select_bins(chunks.sum(-1)[rows_N], uniforms_N)
    return chunk_N * width + _select_bins(chunks[rows_N, chunk_N], offsets_N)[0]


def _select_bins(weights: Tensor, uniforms_N: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin that contains each of `uniforms_N`, and the relative offset in it, which is again uniform."""
    weights = weights.double()
    cdf = weights.cumsum(-1)
    if not cdf[:, -1].isfinite().all():
        raise FloatingPointError("Cannot sample a token: the model's logits are not finite.")
    points = uniforms_N[:, None].clamp(0, 1 - 1e-12) * cdf[:, -1:]
    bins = torch.searchsorted(cdf, points, right=True)
    return bins[:, 0], (1 - (cdf.gather(1, bins) - points) / weights.gather(1, bins))[:, 0]
