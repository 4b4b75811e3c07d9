"""The arguments of a user's grader or reward function, which its parameter names select: ours, verl's or TRL's."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from envs.messages import encode_message
from envs.rewards.attempt import Attempt
from envs.support.plugin_calls import PluginCall
from envs.support.plugins import Plugin
from envs.task_files.cells import get_cell, normalize_row, parse_container

_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_NAMES = ("prompts", "completions", "completion_ids")
_GOLD_COLUMNS = ("solution", "answer", "gold")
_GROUND_TRUTH_COLUMNS = ("gold", "answer", "ground_truth", "solution")
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _get_ground_truth(attempt: Attempt) -> Any:
    """Return verl's column with its original type, such as a dict of test cases, or else the gold or its column."""
    if "reward_model" in (row := attempt.task.row or attempt.task.extra):
        with suppress(KeyError):
            return get_cell(row, "reward_model.ground_truth")
    if attempt.task.gold is not None:
        return attempt.task.gold
    columns = normalize_row(attempt.task.get_row())  # `env.columns.gold ""` disables only the grader.
    return next((columns[name] for name in _GROUND_TRUTH_COLUMNS if columns.get(name) is not None), None)


def _get_extra_info(attempt: Attempt) -> dict[str, Any]:
    columns = attempt.task.get_row()
    extra_info = parse_container(columns.get("extra_info", columns)) or {}
    return extra_info | {"num_turns": len(attempt.messages) + 1, "rollout_reward_scores": {}}


def _get_token_ids(attempt: Attempt) -> list[int]:
    """Return the sampled token ids. An endpoint reports only their count, so it gets that many placeholders."""
    tokens = attempt.get_tokens()
    return tokens.get_ids() if tokens.get_ids else list(range(tokens.token_count))


def _encode_completion(attempt: Attempt) -> list[dict[str, Any]]:
    messages = list(map(encode_message, attempt.messages))
    if len(messages) == 1 and "tool_calls" not in messages[0]:
        messages[0]["content"] = attempt.raw_reply
    return messages


_GETTERS: dict[str, Callable[[Attempt], Any]] = {
    **{name: attrgetter(name) for name in ("reply", "task", "reasoning", "raw_reply", "truncated", "correct")},
    "token_count": lambda attempt: attempt.get_tokens().token_count,
    "messages": lambda attempt: [encode_message(message) for message in (*attempt.prompt, *attempt.messages)],
    "data_source": lambda attempt: (attempt.task.row or {}).get("data_source", attempt.task.domain),
    "solution_str": attrgetter("raw_reply"),
    "ground_truth": _get_ground_truth,
    "extra_info": _get_extra_info,
}
"""The value of each parameter name that a function may declare."""


class Signature:
    """The calling convention of the function of `plugin`."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        try:
            self._parameters = parameters = dict(inspect.signature(plugin.value).parameters)
        except (TypeError, ValueError):
            raise plugin.create_error(f"it must be callable as {plugin.name}(reply, task)") from None
        kinds = [parameter.kind for parameter in parameters.values()]
        self._has_var_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.takes_group = bool(parameters.keys() & _TRL_NAMES) or kinds == [inspect.Parameter.VAR_KEYWORD]
        self.is_external = self.takes_group or bool(parameters.keys() & _VERL_NAMES)
        """Whether the function is written for verl or TRL."""
        self.takes_truncated = "truncated" in parameters
        self._positional: list[str] = []
        self._keywords: dict[str, str] = {}
        """The key in `_GETTERS` for each keyword. `_positional` has those of the positional arguments."""
        if not self.takes_group:
            self._bind_parameters()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the plugin, since the defaults and annotations of its parameters may not be picklable."""
        return Signature, (self._plugin,)

    def build_call(self, attempt: Attempt) -> PluginCall:
        arguments = [_GETTERS[key](attempt) for key in self._positional]
        keywords = {name: _GETTERS[key](attempt) for name, key in self._keywords.items()}
        return PluginCall(self._plugin, arguments, keywords)

    def build_group_call(
        self, attempts: Sequence[Attempt], empty_row: dict[str, None], *, is_conversational: bool
    ) -> PluginCall:
        """Return the call that TRL's `GRPOTrainer` makes for `attempts` of one task. `empty_row` has every column."""
        call = PluginCall(self._plugin, (), {})
        task, tokens, columns = attempts[0].task, attempts[0].get_tokens(), empty_row | attempts[0].task.get_row()
        prompt = columns.pop("prompt", None)
        if is_conversational:
            prompts: list[Any] = [
                prompt if isinstance(prompt, list) else list(map(encode_message, attempt.prompt))
                for attempt in attempts
            ]
        else:
            prompts = [task.prompt or attempt.prompt[-1].content for attempt in attempts]
        keywords = {name: [value] * len(attempts) for name, value in columns.items()} | {
            "prompts": prompts,
            "completions": [_encode_completion(item) if is_conversational else item.raw_reply for item in attempts],
            "completion_ids": list(map(_get_token_ids, attempts)),
            "trainer_state": SimpleNamespace(global_step=tokens.policy_version, max_steps=tokens.max_steps or 1),
            "log_metric": call.logged_values.__setitem__,
            "log_extra": {}.__setitem__,  # TRL's table of completions has no counterpart.
        }
        for name, parameter in self._parameters.items():
            if name in keywords or parameter.kind in _VARIADIC_KINDS:
                continue
            if name in _GETTERS:
                keywords[name] = list(map(_GETTERS[name], attempts))
            elif name in _GOLD_COLUMNS and task.gold is not None:
                keywords[name] = [task.gold] * len(attempts)
            elif parameter.default is parameter.empty:
                raise self._plugin.create_error(
                    f"its parameter {name} is not a column of task {task.task_id}, which has {list(columns)!r:.200}"
                )
        call.keywords = {name: value for name, value in keywords.items() if self._accepts_keyword(name)}
        return call

    def _accepts_keyword(self, name: str) -> bool:
        return self._has_var_keyword or name in self._parameters

    def _bind_parameters(self) -> None:
        """Bind known names by name. The first two parameters are the reply and the task under any other name."""
        for index, (name, parameter) in enumerate(self._parameters.items()):
            is_required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC_KINDS
            leading_keys = ["reply", "task"][index:]
            if parameter.kind is parameter.VAR_POSITIONAL and not self.is_external:
                self._positional = [*self._positional, *self._keywords.values(), *leading_keys]
                self._keywords = {}
            elif name in _GETTERS or (leading_keys and parameter.kind in _POSITIONAL_KINDS):
                key = name if name in _GETTERS else leading_keys[0]
                if parameter.kind is parameter.POSITIONAL_ONLY or (index == len(self._positional) and leading_keys):
                    self._positional.append(key)
                else:
                    self._keywords[name] = key
            elif is_required:
                raise self._plugin.create_error(
                    f"it must be callable as {self._plugin.name}(reply, task), but requires {name}. "
                    f"Its other parameters may be {', '.join(list(_GETTERS)[2:])}"
                )
        if not (self._positional or self._keywords):
            raise self._plugin.create_error(f"it must be callable as {self._plugin.name}(reply, task)")
        if self.is_external and self._has_var_keyword:
            self._keywords |= {name: name for name in _VERL_NAMES if name not in self._parameters}
