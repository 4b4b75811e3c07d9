"""The settings of a rollout. This module must import quickly, because the CLI's help is generated from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
)

from envs.settings import EnvSettings
from envs.support.loopback import is_loopback
from envs.support.settings_model import (
    ADJUSTABLE,
    SettingsSection,
    reject_redacted,
    validate_url,
    validate_variable_name,
)

Backend = Literal["auto", "vllm", "embedded", "openai", "scripted"]
Dtype = Literal["auto", "bfloat16", "float32"]


def _normalize_keyword_table(table: Any, info: ValidationInfo) -> Any:
    """Return `table` with underscores for the hyphens in its keys. Errors omit it, because it may contain a secret."""
    if not isinstance(table, Mapping):
        raise ValueError(f"policy.{info.field_name} must be a table, got {type(table).__name__}")
    reject_redacted(table, f"policy.{info.field_name}")
    return {key.replace("-", "_"): value for key, value in table.items()}


def _validate_base_url(url: str) -> str:
    return validate_url(
        url, "policy.base_url", "http://localhost:8000/v1", "/chat/completions", ". Use policy.api_key_env"
    )


def _validate_api_key_env(name: str) -> str:
    return validate_variable_name(name, "policy.api_key_env")


def _encode_reply(reply: Any) -> Any:
    """Return `reply` as text, because the CLI parser decodes list elements that are JSON."""
    return json.dumps(reply) if isinstance(reply, dict | list) else reply


KeywordTable = Annotated[dict[str, Any], BeforeValidator(_normalize_keyword_table)]


class PolicySettings(SettingsSection):
    model: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The chat model: a Hugging Face Hub id, a local directory, or the endpoint's model name."""
    backend: Backend = "auto"
    """The inference backend. `auto` is `openai` if `base_url` is set, else vLLM if it has a device, else `embedded`."""
    replicas: Annotated[PositiveInt | None, ADJUSTABLE] = None
    """The number of policy replicas. By default, as many as fit on the free GPUs, or one."""
    tensor_parallel_size: Annotated[PositiveInt, ADJUSTABLE] = 1
    """The number of GPUs per vLLM replica."""
    dtype: Dtype = "auto"
    """The compute dtype of the policy and the learner. `auto` is bfloat16 if the hardware supports it."""
    lora_rank: Annotated[PositiveInt, Field(le=512)] | None = None
    """The rank of a LoRA adapter on the linear layers; only it is trained and synced. By default, full fine-tuning."""
    lora_alpha: PositiveInt = 32
    """The LoRA scaling numerator: the adapter's output is multiplied by `lora_alpha / lora_rank`."""
    max_context: PositiveInt = 8192
    """The maximum number of tokens in an episode. The model's limit applies if lower. Large models: up to 32768."""
    template_args: KeywordTable = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    vllm: Annotated[KeywordTable, ADJUSTABLE] = Field(default_factory=dict)
    """Engine arguments passed to vLLM, such as `max_num_seqs`."""
    base_url: Annotated[Annotated[str, AfterValidator(_validate_base_url)] | None, ADJUSTABLE] = None
    """The URL of an OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    api_key_env: Annotated[Annotated[str, AfterValidator(_validate_api_key_env)] | None, ADJUSTABLE] = None
    """The environment variable with the endpoint's API key. For OpenAI and loopback, `OPENAI_API_KEY` by default."""
    max_requests: Annotated[PositiveInt, ADJUSTABLE] = 64
    """The maximum number of concurrent requests to the endpoint, across all workers."""
    reasoning_effort: str | None = None
    """The reasoning effort sent to the endpoint: `low`, `medium`, `high`, or any other value that it accepts."""
    extra_body: KeywordTable = Field(default_factory=dict)
    """Extra fields for each request to the endpoint. The value `null` removes a default field."""
    input_price: Annotated[NonNegativeFloat | None, ADJUSTABLE] = None
    """The price per million prompt tokens, for an endpoint that reports no cost."""
    output_price: Annotated[NonNegativeFloat | None, ADJUSTABLE] = None
    """The price per million completion tokens, including reasoning, for an endpoint that reports no cost."""
    max_cost: Annotated[PositiveFloat | None, ADJUSTABLE] = None
    """The limit on the run's total endpoint cost, a judge's included. The run then stops, and can be resumed."""
    replies: list[Annotated[str, BeforeValidator(_encode_reply)]] = Field(default=['{"answer": "0"}'], min_length=1)
    """The completions of the scripted backend. Each turn's seed selects one."""
    delay: Annotated[NonNegativeFloat, ADJUSTABLE] = 0
    """The scripted backend's latency per completion, in seconds. With `delay_sigma`, it is the median."""
    delay_sigma: Annotated[NonNegativeFloat, ADJUSTABLE] = 0
    """The sigma of a log-normal distribution for `delay`. At 0, the latency is constant."""

    _skips_unsupported_layers: bool = PrivateAttr(default=True)
    _reserves_max_tokens: bool = PrivateAttr(default=True)

    @property
    def skips_unsupported_layers(self) -> bool:
        """Whether LoRA skips the layers that vLLM cannot adapt. False only to resume a run that has trained them."""
        return self._skips_unsupported_layers

    @property
    def reserves_max_tokens(self) -> bool:
        """Whether a prompt must leave room for `sampling.max_tokens`. False only to resume a run that did not."""
        return self._reserves_max_tokens

    def restore_defaults(self, *, skips_unsupported_layers: bool, reserves_max_tokens: bool) -> Self:
        settings = self.model_copy()
        settings._reserves_max_tokens = reserves_max_tokens
        settings._skips_unsupported_layers = skips_unsupported_layers
        return settings

    @property
    def is_endpoint(self) -> bool:
        return self.backend == "openai" or (self.backend == "auto" and self.base_url is not None)

    @property
    def api_key_variable(self) -> str | None:
        """The environment variable with the API key. By default, only OpenAI and loopback receive `OPENAI_API_KEY`."""
        host = urlsplit(self.base_url or "").hostname or ""
        return self.api_key_env or ("OPENAI_API_KEY" if host == "api.openai.com" or is_loopback(host) else None)

    def resolve_model_path(self) -> Self:
        """Return these settings with a local `model` as an absolute path, for actors in another working directory."""
        path = Path(self.model).expanduser()
        return (
            self.model_copy(update={"model": str(path.resolve())}) if path.is_dir() and not self.is_endpoint else self
        )


class SamplingSettings(SettingsSection):
    max_tokens: PositiveInt | None = None
    """The token limit per completion, including reasoning. The default depends on the environment and the model."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.7
    """The sampling temperature, at most 2; 1 for large models. 0 is greedy decoding; training needs at least 0.01."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The cumulative probability for nucleus sampling. Values below 1 are rejected in training."""
    top_k: PositiveInt | None = None
    """The number of most probable tokens to sample from. Rejected in training."""


class RolloutSettings(SettingsSection):
    DEFAULT_ACTION_MAX_TOKENS: ClassVar[int] = 128
    """The default token limit of a completion that is one JSON action."""

    env: EnvSettings = EnvSettings()
    policy: PolicySettings = PolicySettings()
    sampling: SamplingSettings = SamplingSettings()
    group_size: PositiveInt = 8
    """The number of episodes per task."""
    concurrency: Annotated[PositiveInt | None, ADJUSTABLE] = None
    """The limit on running or unread episodes. By default at least 256 per replica, or 4 * `policy.max_requests`."""
    node_timeout: Annotated[PositiveFloat, ADJUSTABLE] = 1800
    """The timeout in seconds for more GPUs to become available, if the run cannot continue without them."""
    seed: int = 0
    """The random seed for the task order and for token sampling."""
    traces: bool = True
    """Whether the dump includes a trace file for each episode."""
