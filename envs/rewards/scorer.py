"""Scoring of a completion: answer extraction, followed by the task's grader."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from envs.rewards.answer_extraction import extract_raw_answer, extract_text_answer
from envs.rewards.exact_grader import ExactGrader
from envs.rewards.graders import make_grader
from envs.rewards.json_answer import extract_json_answer
from envs.rewards.markup import strip_markup


class Scorer:
    """Scores the content of completions. Both methods raise `InvalidAnswerError` if it has no answer."""

    def __init__(
        self,
        spec: Mapping[str, Any] | None,
        gold: str,
        is_json: bool,
        known_scores: Mapping[str, float] = {},
        alternatives: Sequence[str] = (),
    ) -> None:
        """Score against `gold` and its `alternatives`, of which the best match counts.

        `known_scores` replaces the grader for some free-text answers, such as the text of an option.
        """
        self._graders, self._is_json = {text: make_grader(spec, text) for text in (gold, *alternatives)}, is_json
        self._extract_answer = extract_json_answer if is_json else extract_text_answer
        if not is_json and isinstance(self._graders[gold], ExactGrader):
            self._extract_answer = extract_raw_answer
        self._known_scores = {strip_markup(text): score for text, score in known_scores.items()}

    def score_content(self, content: str) -> float:
        score = 0.0
        for result in self._submit_content(content):
            if (score := max(score, float(result.result() if isinstance(result, Future) else result))) >= 1:
                break
        return score

    async def score_content_async(self, content: str) -> float:
        """Return the score of `content` without blocking the event loop on algebra."""
        score = 0.0
        for result in self._submit_content(content):
            value = await asyncio.wrap_future(result) if isinstance(result, Future) else result
            if (score := max(score, float(value))) >= 1:
                break
        return score

    def _submit_content(self, content: str) -> Iterator[float | Future[bool]]:
        """Yield the score of `content` against each gold."""
        if self._known_scores and not self._is_json:
            answer = extract_text_answer(content)
            # Letter case is significant only between known answers that differ in nothing else.
            scores = {score for text, score in self._known_scores.items() if text.casefold() == answer.casefold()}
            if scores:
                yield self._known_scores.get(answer, min(scores))
                return
        answer = self._extract_answer(content)
        for gold, grader in self._graders.items():
            if isinstance(grader, ExactGrader):
                yield grader.submit_answer(answer)
            else:
                # Extraction strips markup, so a gold with markup, such as $HOME, is also compared in stripped form.
                yield 1.0 if not self._is_json and answer == strip_markup(gold) else grader(answer)
