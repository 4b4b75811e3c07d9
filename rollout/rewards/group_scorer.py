"""Application of the reward functions to a finished group."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from envs.errors import InputError
from envs.messages import Message
from envs.rewards.attempt import GRADER_TERM, Attempt, Grade, SampledTokens
from envs.rewards.custom_grader import ScoringFunction
from envs.rewards.settings import RewardSettings
from envs.support.plugin_calls import run_calls
from envs.tasks import Task
from rollout.settings import RolloutSettings
from rollout.types import Episode, Group, Tokens, Turn, split_attempts

if TYPE_CHECKING:
    from rollout.rewards.judge import Judge


class LengthPenalty(NamedTuple):
    max_tokens: int | None
    buffer_tokens: int | None

    def compute_penalty(self, token_count: int, default_max_tokens: int) -> float:
        """Return 0 up to `max_tokens - buffer_tokens`, then a value that falls linearly to -1 at `max_tokens`."""
        max_tokens = self.max_tokens or default_max_tokens
        buffer_tokens = min(self.buffer_tokens or max_tokens, max_tokens)
        return max(-1.0, min(0.0, (max_tokens - buffer_tokens - token_count) / buffer_tokens))


class RewardTerm(NamedTuple):
    name: str
    weight: float
    function: "ScoringFunction | LengthPenalty | Judge"
    takes_group: bool


@dataclass(frozen=True)
class GroupScorer:
    terms: Sequence[RewardTerm] = ()
    has_attempts: bool = True
    max_steps: int = 0

    @property
    def needs_whole_groups(self) -> bool:
        return any(term.takes_group for term in self.terms)

    def describe_tokens(self, tokens: Tokens, turns: Sequence[Turn], tokenizer: Any) -> SampledTokens:
        """Return the tokens of the consecutive `turns`. Without a `tokenizer`, only their count is known."""
        token_count = sum([turn.end - turn.start for turn in turns])
        if tokenizer is None:
            return SampledTokens(token_count, None, None, turns[0].first_version, self.max_steps)
        get_ids = tokens[turns[0].start : turns[-1].end].tolist
        return SampledTokens(
            token_count,
            get_ids,
            lambda: tokenizer.backend_tokenizer.decode(get_ids(), skip_special_tokens=True),
            turns[0].first_version,
            self.max_steps,
        )

    async def score_group(self, group: Group, tokenizer: Any, get_max_tokens: Callable[[], int]) -> Group:
        """Return `group` with the weighted terms added to its rewards. A group function sees its n-th attempts."""
        task = group.task
        if task.row:  # An environment keeps in `extra` only the columns that it reads itself.
            task = replace(task, extra={name.lower(): value for name, value in task.get_row().items()} | task.extra)
        slices = [self._split_episode(episode) for episode in group.episodes]
        attempts = list(map(partial(self._build_attempts, task, tokenizer), group.episodes, slices))
        comparison_groups = [list(filter(None, items)) for items in zip_longest(*attempts)]
        columns = await self._compute_grades(comparison_groups, get_max_tokens)
        grades_by_id = dict(zip(map(id, chain(*comparison_groups)), zip(*columns, strict=True), strict=False))
        grades = [[grades_by_id.get(id(attempt), ()) for attempt in items] for items in attempts]
        return Group(group.id, group.task, list(map(self._apply_grades, group.episodes, slices, grades)), group.first)

    def _split_episode(self, episode: Episode) -> list[slice]:
        is_split = self.has_attempts and episode.reply is None
        return split_attempts(episode.turns) if is_split else [slice(0, len(episode.turns))]

    def _build_attempts(self, task: Task, tokenizer: Any, episode: Episode, slices: Sequence[slice]) -> list[Attempt]:
        turns, messages = episode.turns, episode.messages
        if episode.reply is not None:  # An agent's turns may be in several branches, so they have no single text.
            reasoning = "\n".join(message.reasoning for message in messages if message.reasoning)
            prompt, reply = task.build_prompt_messages(""), Message("assistant", episode.reply, reasoning or None)
            get_tokens = partial(self.describe_tokens, episode.tokens, turns, None)
            return [Attempt(task, prompt, [reply], episode.is_reply_truncated, get_tokens, episode.correct)]
        indices = [index for _, index in episode.list_turn_indices()]
        prompt = messages[: indices[0]]
        return [
            Attempt(
                task,
                prompt,
                messages[indices[part.start] : indices[part.stop - 1] + 1],
                turns[part.stop - 1].truncated,
                partial(self.describe_tokens, episode.tokens, turns[part], tokenizer),
                turns[part.stop - 1].is_correct if self.has_attempts else episode.correct,
            )
            for part in slices
        ]

    async def _compute_grades(
        self, groups: Sequence[Sequence[Attempt]], get_max_tokens: Callable[[], int]
    ) -> list[list[Grade]]:
        """Return the grades of each term, for all attempts of `groups` in order."""
        functions = [term.function for term in self.terms]
        calls = [item.build_calls(groups) if isinstance(item, ScoringFunction) else [] for item in functions]
        await run_calls(list(chain.from_iterable(calls)))
        columns: dict[int, list[Grade]] = {}
        judges = {}
        for index, function in enumerate(functions):
            if isinstance(function, ScoringFunction):
                columns[index] = await function.read_grades(calls[index], groups)
            elif isinstance(function, LengthPenalty):
                counts, max_tokens = [item.get_tokens().token_count for item in chain(*groups)], get_max_tokens()
                columns[index] = [Grade(function.compute_penalty(count, max_tokens)) for count in counts]
            else:
                judges[index] = function
        if judges:  # They come last, so that nothing is billed for a group that another function fails.
            results = await asyncio.gather(*(judge.grade_attempts(groups) for judge in judges.values()))
            columns.update(zip(judges, results, strict=True))
        return [columns[index] for index in range(len(functions))]

    def _apply_grades(self, episode: Episode, slices: Sequence[slice], grades: Sequence[Sequence[Grade]]) -> Episode:
        """Add to each attempt's reward its own terms, and to the episode's their means over the attempts."""
        turns, bonus_sum, values = list(episode.turns), 0.0, defaultdict(list)
        for turn in turns:
            for key, value in turn.logged_values.items() if turn.logged_values else ():
                values[f"{GRADER_TERM}/{key}"].append(value)
        for part, attempt_grades in zip(slices, grades, strict=True):
            turn, bonus = turns[part.stop - 1], 0.0
            cost = turn.cost
            for term, grade in zip(self.terms, attempt_grades, strict=True):
                if (score := grade.score) is not None:
                    bonus += term.weight * score
                    values[term.name].append(score)
                for key, value in grade.logged_values.items() if grade.logged_values else ():
                    values[f"{term.name}/{key}"].append(value)
                cost += grade.cost
            bonus_sum += bonus
            if self.has_attempts:
                turn = turn._replace(reward=(turn.reward or 0.0) + bonus, correct=turn.is_correct, cost=cost)
            else:
                turn = turn._replace(cost=cost)
            turns[part.stop - 1] = turn
        terms = {} if episode.reward is None else {GRADER_TERM: episode.reward}
        terms |= {name: sum(items) / len(items) for name, items in values.items()}
        return episode._replace(turns=turns, reward=(episode.reward or 0.0) + bonus_sum / len(slices), terms=terms)


def build_group_scorer(settings: RolloutSettings, tasks: Iterable[Task] = ()) -> GroupScorer:
    """Load the functions of `env.rewards`. A repeated name gets a numeric suffix."""
    terms: dict[str, RewardTerm] = {}
    for reward in settings.env.rewards:
        term = _build_term(reward, settings, tasks)
        names = (term.name, *(f"{term.name}_{number}" for number in range(2, len(terms) + 3)))
        name = next(name for name in names if name not in (GRADER_TERM, *terms))
        terms[name] = term._replace(name=name)
    return GroupScorer(list(terms.values()), settings.env.spec.has_attempts, getattr(settings, "steps", 0))


def _build_term(reward: RewardSettings, settings: RolloutSettings, tasks: Iterable[Task]) -> RewardTerm:
    if reward.function == "judge":
        from rollout.rewards.judge import Judge  # Deferred, since it imports aiohttp.

        return RewardTerm("judge", reward.weight, Judge(reward, settings.policy.max_cost), bool(reward.rank))
    if reward.function == "length":
        max_tokens = reward.max_tokens or settings.sampling.max_tokens
        if not max_tokens and settings.policy.is_endpoint:
            raise InputError("env.rewards: with an endpoint, length needs its max_tokens or sampling.max_tokens.")
        if max_tokens and (reward.buffer_tokens or 0) > max_tokens:
            raise InputError(f"env.rewards.buffer_tokens must be at most {max_tokens}, got {reward.buffer_tokens}.")
        return RewardTerm("length", reward.weight, LengthPenalty(max_tokens, reward.buffer_tokens), False)
    function = ScoringFunction("env.rewards", reward.function, tasks)
    return RewardTerm(function.name, reward.weight, function, function.signature.takes_group)
