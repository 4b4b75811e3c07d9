"""The interfaces of the policy backends, and their factory."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from rollout.runtime import disable_gc_for_imports
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Completion, EndpointRequest, EndpointResponse, EndpointStatus, Request
from rollout.weight_transfer.base import WeightReceiver

_BACKENDS = {
    "vllm": "rollout.policy.vllm:VllmPolicy",
    "openai": "rollout.policy.openai.client:OpenAIPolicy",
    "embedded": "rollout.policy.embedded:EmbeddedPolicy",
    "scripted": "rollout.policy.scripted:ScriptedPolicy",
}


@dataclass(frozen=True)
class PolicySpec:
    settings: PolicySettings
    """The settings, with `backend` and `max_context` resolved."""
    sampling: SamplingSettings
    renderer: Any
    """The model's `Renderer`, or None for an endpoint."""
    device: str = "cpu"
    gpu_fraction: float = 1.0
    """The fraction of its GPU's memory that this replica may use."""
    api_key: str = field(default="", repr=False)
    spent: float = 0.0
    """The run's endpoint cost before this replica started."""
    has_learner: bool = False
    """Whether the run has a learner, which may connect to this replica."""


@runtime_checkable
class TokenPolicy(Protocol):
    """A backend that samples tokens from tokens, and whose weights can be updated."""

    version: int
    """The version of the last weight update, or 0 for the initial weights."""
    prompt_tokens: int
    """The prompt tokens of all requests so far. It stays 0 in a backend that does not report cache hits."""
    cached_tokens: int
    """The prompt tokens that were prefix cache hits."""

    async def generate(self, request: Request) -> Completion:
        """Sample until a stop token or `request.max_tokens`. A new episode never uses an older version's cache."""

    async def update_weights(self, weights: WeightReceiver) -> float:
        """Verify and load `weights`, and return the seconds for which sampling was paused.

        Requests in flight continue with the new weights. With `lora_rank` set, these are the adapter's tensors.
        """

    async def close(self) -> None: ...


class PausablePolicy(Protocol):
    """A `TokenPolicy` that can alternate with the learner on one GPU."""

    async def set_paused(self, is_paused: bool) -> None:
        """Pause or resume sampling. Requests in flight are kept, and weights can be updated during a pause."""


@runtime_checkable
class ChatPolicy(Protocol):
    """A chat completions endpoint, which takes messages and has fixed weights."""

    async def generate(self, request: EndpointRequest) -> EndpointResponse | str:
        """Return the endpoint's response to `request`, or its error message if the context is full."""

    def get_endpoint_status(self) -> EndpointStatus: ...

    async def close(self) -> None: ...


def make_policy(spec: PolicySpec) -> TokenPolicy | ChatPolicy:
    with disable_gc_for_imports():
        policy_class = pkgutil.resolve_name(_BACKENDS[spec.settings.backend])
    return policy_class(spec)
