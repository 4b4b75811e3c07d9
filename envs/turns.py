"""Turn limits and reward reduction for multi-turn environments."""

from collections.abc import Callable, Sequence

from envs.base import StepResult
from envs.messages import Message
from envs.settings import EnvSettings
from envs.tasks import Task

_REDUCERS: dict[str, Callable[[list[float]], float]] = {"last": lambda rewards: rewards[-1], "sum": sum, "max": max}


class RewardAccumulator:
    """The turn count and rewards of one episode. An episode with no step reward has the reward 0.

    The episode ends after `env.max_turns` turns, or after `env.attempts` consecutive invalid completions.
    """

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._rewards: list[float] = []
        self._turn_count = self._invalid_streak = 0

    def record_turn(
        self, rewards: Sequence[float | None], messages: Sequence[Message], *, is_done: bool, is_valid: bool
    ) -> StepResult:
        """Add a turn with one of `rewards` for each of its actions, and return its result."""
        turn_rewards = [float(reward) for reward in rewards if reward is not None]
        self._rewards += turn_rewards
        self._turn_count, self._invalid_streak = self._turn_count + 1, 0 if is_valid else self._invalid_streak + 1
        reached_limit = not is_done and (
            self._turn_count == self._settings.max_turns or self._invalid_streak == self._settings.attempts
        )
        reward, episode_reward = self._reduce_rewards(turn_rewards), self._reduce_rewards(self._rewards) or 0.0
        return StepResult(reward, episode_reward, is_done or reached_limit, is_valid, messages, reached_limit)

    def truncate_episode(self) -> StepResult:
        return StepResult(None, self._reduce_rewards(self._rewards) or 0.0, done=True)

    def _reduce_rewards(self, rewards: list[float]) -> float | None:
        return _REDUCERS[self._settings.reward](rewards) if rewards else None


def build_initial_messages(task: Task, system_prompt: str, observation: str) -> list[Message]:
    """Return the first messages of an episode. `task.prompt` precedes `observation`, unless that contains it."""
    *history, _ = task.build_prompt_messages(system_prompt)
    text = observation if task.prompt in observation else f"{task.prompt}\n\n{observation}".strip()
    return [*history, Message("user", text or "Begin.")]
