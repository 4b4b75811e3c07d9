"""The chat completions protocol, including the variations between providers and servers."""

import re
import time
import uuid
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson

from envs.messages import THINK_CLOSE, THINK_OPEN, Message, ToolCall
from rollout.policy.openai.prompt_truncation import OllamaResponse
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import EndpointResponse, StopReason, Turn

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_TOOL_FINISH_REASONS = ("tool_calls", "tool_call", "tool_use", "function_call")
_FINISH_REASONS = {
    StopReason.DONE: (
        *("stop", "eos", "eos_token", "end", "end_turn", "stop_sequence", "complete", "completed", "normal"),
        *_TOOL_FINISH_REASONS,
    ),
    StopReason.MAX_TOKENS: (
        *("length", "max_tokens", "max_output_tokens", "max_length", "token_limit"),
        *("model_length", "model_context_window_exceeded", "repetition"),
    ),
    StopReason.FILTERED: (
        *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
    ),
}
_STOP_REASONS = {name: stop_reason for stop_reason, names in _FINISH_REASONS.items() for name in names}
_UNQUOTED_THINK_CLOSE = re.compile(f"{THINK_CLOSE}(?<![`'\"]{THINK_CLOSE})")


class RetryableResponseError(Exception):
    """A request that returned no usable completion and may be retried."""


class ContentFilterError(Exception):
    """A completion that the provider's content filter blocked, fully or partly."""


class Usage(NamedTuple):
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    """The completion tokens, including reasoning."""
    reasoning_tokens: int = 0
    cost: float | None = None


def build_request_fields(settings: PolicySettings, sampling: SamplingSettings) -> dict[str, Any]:
    """Return the fields that all requests share. A field whose value is None is not sent."""
    # OpenAI's reasoning models reject `max_tokens`, and several other servers support only that name.
    is_openai = (urlsplit(settings.base_url or "").hostname or "").endswith((".openai.com", ".openai.azure.com"))
    return {
        "model": settings.model,
        "max_completion_tokens" if is_openai else "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if sampling.top_p < 1 else None,
        "top_k": sampling.top_k,
        "reasoning_effort": settings.reasoning_effort,
        "chat_template_kwargs": settings.template_args or None,
    } | {name: None if value == "null" else value for name, value in settings.extra_body.items()}  # TOML has no null.


def parse_usage(body: Any) -> Usage | None:
    if not (isinstance(body, dict) and (usage := body.get("usage"))):
        return None
    try:
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        completion_tokens = int(usage.get("completion_tokens") or 0)
        details = usage.get("completion_tokens_details") or usage
        reasoning_tokens = int(details.get("reasoning_tokens") or 0)
        cost = raw_cost.get("total_cost") if isinstance(raw_cost := usage.get("cost"), dict) else raw_cost
        cost = None if cost is None else float(cost)
        if usage.get("is_byok"):  # With the user's provider key, OpenRouter's cost is only its fee.
            provider_cost = (usage.get("cost_details") or {}).get("upstream_inference_cost")
            cost = None if provider_cost is None else (cost or 0) + float(provider_cost)
        # Most providers include reasoning in `completion_tokens`. The others include it in `total_tokens`.
        sampled_tokens = max(completion_tokens, int(usage.get("total_tokens") or 0) - prompt_tokens)
    except (AttributeError, TypeError, ValueError):
        return None
    if sampled_tokens < reasoning_tokens:
        sampled_tokens += reasoning_tokens
    return Usage(prompt_tokens, sampled_tokens, reasoning_tokens, cost)


def parse_response(body: dict[str, Any], usage: Usage | None, cost: float, max_tokens: object) -> EndpointResponse:
    """Return the completion in `body`. Raise RetryableResponseError unless it stopped or reached a token limit."""
    prompt_tokens, sampled_tokens, reasoning_tokens, _ = usage or Usage()
    try:
        choice = body["choices"][0]
        stop_reason = _parse_stop_reason(choice, reached_limit=sampled_tokens == max_tokens)
        message, echo = _parse_message(choice["message"], truncated=stop_reason is not StopReason.DONE)
    except (AttributeError, LookupError, TypeError) as error:
        raise RetryableResponseError(f"the response is not a chat completion ({error!r})") from None
    turn = Turn(prompt_tokens, prompt_tokens + sampled_tokens, stop_reason, reasoning_tokens, time.time(), cost=cost)
    response_type = OllamaResponse if body.get("system_fingerprint") == "fp_ollama" else EndpointResponse
    return response_type(message, turn, orjson.dumps(echo))


def _parse_stop_reason(choice: dict[str, Any], *, reached_limit: bool) -> StopReason:
    """Return the stop reason of `choice`. `reached_limit` is whether it has exactly the request's token limit."""
    finish_reason = choice.get("finish_reason")
    # Gemini appends a detail, as in "content_filter: RECITATION".
    normalized_reason = "" if finish_reason is None else finish_reason.partition(":")[0].lower()
    stop_reason = _STOP_REASONS.get(normalized_reason or "stop")
    if stop_reason is None:
        raise RetryableResponseError(f"the completion has the unsupported finish_reason {finish_reason!r}")
    if stop_reason is StopReason.FILTERED:
        raise ContentFilterError(f"finish_reason {finish_reason!r}")
    if stop_reason is StopReason.MAX_TOKENS:
        return stop_reason
    message = choice["message"]
    has_output = any(map(message.get, ("content", "tool_calls", "function_call", "refusal")))
    # vLLM 0.32 reports tool_calls even for a call that it truncated.
    is_explicit_stop = bool(normalized_reason) and normalized_reason not in _TOOL_FINISH_REASONS
    if reached_limit and not (is_explicit_stop and has_output):
        return StopReason.MAX_TOKENS
    if not (has_output or (is_explicit_stop and message)):
        raise RetryableResponseError(f"the completion has no content and finish_reason {finish_reason!r}")
    return stop_reason


def _parse_message(raw_message: dict[str, Any], *, truncated: bool) -> tuple[Message, dict[str, Any]]:
    """Return `raw_message` as a `Message`, and in the form that later requests send back."""
    if not isinstance(content := raw_message.get("content"), str | list | None):
        raise TypeError(f"content has type {type(content).__name__}")
    content = content or raw_message.get("refusal") or ""
    thinking = "".join(_extract_text(part.get("thinking")) for part in content) if isinstance(content, list) else ""
    has_reasoning = bool(thinking) or any(map(raw_message.get, _REASONING_FIELDS))
    content_text = _extract_text(content)
    message = Message.from_completion(content_text if has_reasoning else _restore_think_tag(content_text))
    for text in (thinking, *map(raw_message.get, _REASONING_FIELDS)):
        if isinstance(text, str) and text.strip():
            message = message._replace(reasoning=text)
    echo: dict[str, Any] = {"role": "assistant", "content": message.content}
    legacy_call = raw_message.get("function_call")
    if not (entries := raw_message.get("tool_calls") or (legacy_call and [{"function": legacy_call}])):
        return message, echo

    calls = [_parse_tool_call(entry, truncated=truncated and entry is entries[-1]) for entry in entries]
    # Interleaved reasoning and its signatures must be sent back. Servers parse the arguments again.
    echo["content"] = content
    echo |= {name: raw_message[name] for name in (*_REASONING_FIELDS, "reasoning_details") if raw_message.get(name)}
    echo["tool_calls"] = [
        {name: value for name, value in entry.items() if name != "index"}
        | {"id": call.id, "type": "function", "function": _encode_function(call)}
        for entry, call in zip(entries, calls, strict=True)
    ]
    return message._replace(tool_calls=tuple(calls)), echo


def _restore_think_tag(text: str) -> str:
    """Prepend the opening tag if `text` only closes it. Some templates put that tag at the end of the prompt."""
    match = _UNQUOTED_THINK_CLOSE.search(text)
    return THINK_OPEN + text if match and THINK_OPEN not in text[: match.start()] else text


def _extract_text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or part.get("refusal") or "" for part in content)
    return content or ""


def _parse_tool_call(entry: dict[str, Any], *, truncated: bool) -> ToolCall:
    name, arguments = str(entry["function"].get("name") or ""), entry["function"].get("arguments")
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments or {}).decode()
    call_id = str(entry.get("id") or uuid.uuid4().hex[:9])
    # Some servers close the JSON of a truncated call. An empty name prevents its execution.
    return ToolCall(call_id, "", arguments) if truncated else ToolCall(call_id, name, arguments.strip() or "{}")


def _encode_function(call: ToolCall) -> dict[str, str]:
    """Return the `function` field for `call`, with placeholders for a missing name or malformed arguments."""
    return {"name": call.name or "unreadable", "arguments": call.arguments if call.parse_arguments() else "{}"}
