"""The Quant Desk environment: several attempts at one task, with feedback between them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from envs.base import ReplySetting, StepResult
from envs.messages import Message
from envs.rewards.attempt import Attempt, Grade, current_tokens
from envs.rewards.json_answer import ANSWER_FORMAT, InvalidAnswerError
from envs.rewards.scorer import Scorer
from envs.task_files.choices import score_option_spellings
from envs.tasks import Task

ReplyMode = Literal["json", "text"]

# With a one-shot example, 40% of the default model's first completions are valid; with an instruction alone, 1%.
SYSTEM_PROMPT = 'Reply with JSON only. Example:\nuser\nWhat is 20 + 22?\nassistant\n{"answer": "42"}'

_SYSTEM_PROMPTS = {"json": SYSTEM_PROMPT, "text": 'Solve the problem. End with a line "Answer: " and only the answer.'}
_FORMAT_REMINDERS = {"json": f"Reply only {ANSWER_FORMAT}", "text": 'End with a line "Answer: ..."'}


class QuantDesk:
    """An episode that ends on a correct answer or after the last attempt. Its reward is the best score.

    A custom `grader` scores the full completion. Without one, a task with no gold is unscored and has one turn.
    """

    tools = ()

    def __init__(
        self,
        task: Task,
        attempts: int = 3,
        system_prompt: str | None = None,
        reply: ReplySetting = "json",
        grader: Callable[[Attempt], Awaitable[Grade]] | None = None,
    ) -> None:
        if attempts < 1:
            raise ValueError(f"attempts must be at least 1, got {attempts}")
        self._task, self._grader = task, grader
        reply = resolve_reply_mode(task, reply)
        default_prompt = "" if grader else get_default_system_prompt(task, reply)
        self._system_prompt = default_prompt if system_prompt is None else system_prompt
        self._scorer = None if grader or task.gold is None else _make_scorer(task, reply)
        self._format_reminder = "Give a shorter one." if grader else _FORMAT_REMINDERS[reply]
        # Truncation invalidates only free text: the closing brace proves that a JSON action is complete.
        self._is_free_text = bool(grader or (self._scorer and reply == "text"))
        self._remaining_attempts = attempts
        self._best_score: float | None = None
        self._is_done = False

    async def reset(self) -> Sequence[Message]:
        return self._task.build_prompt_messages(self._system_prompt)

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        if self._is_done:
            raise RuntimeError("step() was called after the episode ended")
        error = "Truncated reply" if truncated and self._is_free_text else None
        if self._grader:
            prompt = self._task.build_prompt_messages(self._system_prompt)
            grade = await self._grader(Attempt(self._task, prompt, [completion], truncated, current_tokens.get()))
        elif error:  # "Answer: 1" may be the start of "Answer: 12".
            grade = Grade(0.0)
        elif self._scorer:
            try:
                grade = Grade(await self._scorer.score_content_async(completion.content))
            except InvalidAnswerError as invalid:
                grade, error = Grade(0.0), str(invalid)
        else:
            self._is_done = True
            return StepResult(None, None, done=True)
        score = grade.score or 0.0
        is_correct = score >= 1 if grade.correct is None else grade.correct
        self._remaining_attempts -= 1
        self._best_score = score if self._best_score is None else max(self._best_score, score)
        # A TRL function returns None for a task that it cannot grade, so another attempt would not help.
        self._is_done = is_correct or not self._remaining_attempts or grade.score is None
        messages = () if self._is_done else (Message("user", grade.feedback or self._format_feedback(grade, error)),)
        return StepResult(
            score,
            self._best_score,
            self._is_done,
            valid=is_correct or error is None,
            messages=messages,
            correct=is_correct,
            logged_values=grade.logged_values,
        )

    async def truncate_episode(self) -> StepResult:
        return StepResult(None, self._best_score or 0.0, done=True)

    async def close(self) -> None:
        """Do nothing: the environment holds no resources."""

    def _format_feedback(self, grade: Grade, error: str | None) -> str:
        """Return feedback that is fixed, so it cannot leak the gold, and short, since its tokens cost training time."""
        if error:
            return f"{error}. {self._format_reminder}"
        # If the grader states success, its score may be positive for another reason, such as the format.
        is_partial = grade.correct is None and (grade.score or 0) > 0
        return f"{'Partly correct' if is_partial else 'Incorrect'}. Try a different answer."


def resolve_reply_mode(task: Task, reply: ReplySetting) -> ReplyMode:
    """Return `reply`, or for `auto` the default mode of `task`."""
    return reply if reply != "auto" else "text" if task.is_free_text else "json"


def get_default_system_prompt(task: Task, reply: ReplySetting) -> str:
    """Return the format instruction of the mode `reply`, or an empty string if `task` is unscored."""
    return "" if task.gold is None else _SYSTEM_PROMPTS[resolve_reply_mode(task, reply)]


def score_completion(task: Task, completion: str, mode: ReplySetting = "json") -> float:
    """Return the score of `completion`, which may start with a think block. Raise `ValueError` without a gold."""
    scorer = _make_scorer(task, resolve_reply_mode(task, mode))
    try:
        return scorer.score_content(Message.from_completion(completion).content)
    except InvalidAnswerError:
        return 0.0


def _make_scorer(task: Task, mode: ReplyMode) -> Scorer:
    if task.gold is None:
        raise ValueError(f"task {task.task_id!r:.60} has no gold, so a completion cannot be scored")
    known_scores = score_option_spellings(task.prompt, task.gold)
    return Scorer(task.grader, task.gold, mode == "json", known_scores, task.alternatives)
