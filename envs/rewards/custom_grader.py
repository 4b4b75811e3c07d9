"""The user's scoring functions: the grader that `env.grader` names, and the functions of `env.rewards`."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from envs.errors import RolloutError
from envs.rewards.attempt import Attempt, Grade
from envs.rewards.signatures import Signature
from envs.support.plugin_calls import PluginCall, run_calls
from envs.support.plugins import Plugin, PluginReference
from envs.tasks import Task

_BUILTIN_NUMBERS = (float, int, bool)
_STRING_ACCESS_ERRORS = ("string indices must be", "string index out of range", "'str' object has no attribute 'get'")
"""The errors from indexing a string as a list of messages."""


class ScoringFunction:
    def __init__(self, setting: str, reference: PluginReference, tasks: Iterable[Task] = ()) -> None:
        """Load `reference`. As in TRL, a column that only some of `tasks` have is None for the others."""
        self._plugin = Plugin(setting, reference)
        self.name, self.signature = self._plugin.name, Signature(self._plugin)
        self._needs_messages = False
        rows = (task.row or () for task in tasks) if self.signature.takes_group else ()
        self._empty_row = dict.fromkeys(chain.from_iterable(rows))

    def build_calls(self, groups: Sequence[Sequence[Attempt]]) -> list[PluginCall]:
        """Return a call for each of `groups` if the function takes a group, else for each of their attempts."""
        if not self.signature.takes_group:
            return [self.signature.build_call(attempt) for group in groups for attempt in group]
        task = groups[0][0].task
        # As in TRL, completions are lists of messages if the task file's prompts are.
        has_messages = any(isinstance((task.row or {}).get(name), list) for name in ("prompt", "messages"))
        is_conversational = self._needs_messages or has_messages or bool(task.history)
        return [
            self.signature.build_group_call(group, self._empty_row, is_conversational=is_conversational)
            for group in groups
        ]

    async def read_grades(self, calls: Sequence[PluginCall], groups: Sequence[Sequence[Attempt]]) -> list[Grade]:
        """Return the grade of each attempt in `groups`, from the finished `calls` of `build_calls`."""
        if not self.signature.takes_group:
            return [self._parse_result(self._get_result(call)) for call in calls]
        grades = []
        for call, group in zip(calls, groups, strict=True):
            if _is_string_access_error(call.error) and await self._probe_needs_messages(group):
                call = self.signature.build_group_call(group, self._empty_row, is_conversational=True)
                await run_calls([call])
                self._needs_messages |= not call.error
            result = self._get_result(call)
            is_sequence = isinstance(result, Iterable) and not (isinstance(result, str | Mapping) or is_number(result))
            if len(values := list(result) if is_sequence else []) != len(group):
                raise RolloutError(f"{self.name} must return a list of {len(group)} rewards, not {result!r:.80}")
            grades += [self._parse_result(value, call.logged_values) for value in values]
        return grades

    async def _probe_needs_messages(self, group: Sequence[Attempt]) -> bool:
        """Return whether the function reads `completion[0]["content"]`, although the task file has plain prompts.

        The probe has fixed completions, so that the policy's text cannot change the calling convention.
        """
        call = self.signature.build_group_call(group, self._empty_row, is_conversational=False)
        if "completions" in call.keywords:
            call.keywords["completions"] = ["text"] * len(group)
        await run_calls([call])
        return _is_string_access_error(call.error)

    def _get_result(self, call: PluginCall) -> Any:
        if call.error:
            is_described = type(call.error) is RolloutError
            raise RolloutError(str(call.error) if is_described else self._plugin.describe_error(call.error))
        return call.result

    def _parse_result(self, result: Any, logged_values: Mapping[str, Any] = {}) -> Grade:
        if type(result) in _BUILTIN_NUMBERS and math.isfinite(result) and not logged_values:
            return Grade(float(result))
        is_dict = isinstance(result, dict)
        fields = {**logged_values, **result} if is_dict else {**logged_values, "score": result}
        score, correct, feedback = fields.pop("score", ""), fields.pop("correct", None), fields.pop("feedback", None)
        if is_number(score) and math.isfinite(score):
            score = float(score)
        elif score is None or (self.signature.takes_group and is_number(score) and math.isnan(score)):
            score = None  # TRL treats NaN as None.
        else:
            raise RolloutError(f"{self.name} must return a number, not {result!r:.80}. A dict needs a finite score")
        if not (correct is None or (is_number(correct) and correct in (0, 1))) or not isinstance(feedback, str | None):
            raise RolloutError(f"{self.name} must return a boolean correct and a string feedback, not {result!r:.80}")
        values = {str(key): float(value) for key, value in fields.items() if is_number(value) and math.isfinite(value)}
        if correct is None and "acc" in values:  # verl's name.
            correct = values["acc"] >= 1
        return Grade(score, None if correct is None else bool(correct), feedback, values if values or is_dict else None)


async def run_grader(grader: ScoringFunction, attempt: Attempt) -> Grade:
    """Return the grade of `attempt`. If it is truncated, only a grader that takes `truncated` can score it above 0."""
    is_rejected = attempt.truncated and not grader.signature.takes_truncated
    await run_calls(calls := grader.build_calls([[attempt]]))
    [grade] = await grader.read_grades(calls, [[attempt]])
    if grade.score is None and not grader.signature.takes_group:
        raise RolloutError(f"{grader.name} must return a number, not None")
    # If wrong answers score below 0, as in DAPO or with a length penalty, a fixed score of 0 would reward truncation.
    return Grade(min(0.0, grade.score or 0.0), correct=False) if is_rejected else grade


def _is_string_access_error(error: BaseException | None) -> bool:
    return error is not None and any(text in str(error) for text in _STRING_ACCESS_ERRORS)


def is_number(value: Any) -> bool:
    """Return whether `value` is a real scalar, including NumPy booleans and torch scalars (not `numbers.Real`)."""
    return type(value) in _BUILTIN_NUMBERS or isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
