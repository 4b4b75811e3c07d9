"""The workloads of `bench_gpu.py`, and the episodes that run them in our trainer.

A random model almost never ends its turn, so a request's token limit sets its reply's length. Every step of every side
has the same prompts and the same lengths.
"""

import random
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bench_options import PROMPT_TOKENS, Options

from envs.base import StepResult
from envs.messages import Message
from envs.tasks import Task
from rollout.episode_runner import EpisodeRunner
from rollout.types import Group, GroupSpec, Request, derive_seed

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
FEEDBACK = Message("user", "Wrong.")
# The generated tokenizer encodes each byte as one token.
_TEMPLATE_TOKENS = len("<user\n>\n<assistant\n")
FEEDBACK_TOKENS = len(">\n") + _TEMPLATE_TOKENS + len(FEEDBACK.content)
"""The number of tokens between two replies."""


class Workload(NamedTuple):
    name: str
    group_count: int
    group_size: int
    attempts: int
    median_tokens: int
    max_tokens: int
    sigma: float = 0
    """The sigma of the log-normal distribution of reply lengths."""

    @property
    def episode_count(self) -> int:
        return self.group_count * self.group_size

    def build_tasks(self) -> list[Task]:
        """Return a task per group. Its `extra["lengths"]` has the reply length of each attempt of each episode."""
        rng = random.Random(self.name)

        def sample_length() -> int:
            return max(1, min(self.max_tokens, round(self.median_tokens * rng.lognormvariate(0, self.sigma))))

        return [
            Task(
                task_id=f"{self.name}-{index}",
                prompt="".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS - _TEMPLATE_TOKENS)),
                extra={"lengths": [[sample_length() for _ in range(self.attempts)] for _ in range(self.group_size)]},
            )
            for index in range(self.group_count)
        ]

    def list_reply_tokens(self) -> list[int]:
        """Return the number of sampled tokens in each episode."""
        return [sum(lengths) for task in self.build_tasks() for lengths in task.extra["lengths"]]

    def list_completion_tokens(self) -> list[int]:
        """Return the number of tokens after the prompt in each episode, feedback included."""
        return [count + (self.attempts - 1) * FEEDBACK_TOKENS for count in self.list_reply_tokens()]


WORKLOADS = [
    Workload("short", group_count=32, group_size=8, attempts=1, median_tokens=32, max_tokens=32),
    Workload("long", group_count=16, group_size=16, attempts=1, median_tokens=512, max_tokens=512),
    Workload("uneven", group_count=32, group_size=8, attempts=3, median_tokens=64, max_tokens=512, sigma=0.8),
]


def select_workloads(options: Options) -> list[Workload]:
    """Return the workloads in `options.workloads`, scaled down if `options.size` is tiny."""
    workloads = [workload for workload in WORKLOADS if workload.name in options.workloads]
    if options.size != "tiny":
        return workloads
    return [
        Workload(name, group_count // 8, group_size // 4, attempts, median_tokens // 16, max_tokens // 16, sigma)
        for name, group_count, group_size, attempts, median_tokens, max_tokens, sigma in workloads
    ]


class RandomRewardEnvironment:
    """An episode that uses all of its task's attempts. Random rewards give every group nonzero advantages."""

    tools = ()

    def __init__(self, task: Task) -> None:
        self._task, self._remaining_attempts = task, len(task.extra["lengths"][0])

    async def reset(self) -> Sequence[Message]:
        return self._task.build_prompt_messages("")

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        self._remaining_attempts -= 1
        reward, is_done = random.random(), not self._remaining_attempts
        return StepResult(reward, reward, is_done, messages=() if is_done else (FEEDBACK,))

    async def truncate_episode(self) -> StepResult:
        return StepResult(None, 0.0, done=True)

    async def close(self) -> None:
        """Do nothing: the environment holds no resources."""


@dataclass(frozen=True)
class FixedLengthRunner(EpisodeRunner):
    """Takes each request's token limit from its task, so that one set of actors can run all workloads."""

    async def run_group(self, spec: GroupSpec, generate: Any, *arguments: Any, **keywords: Any) -> Group:
        lengths_by_seed = {
            derive_seed(self.seed, spec.id, episode_index, attempt): length
            for episode_index, lengths in enumerate(spec.task.extra["lengths"])
            for attempt, length in enumerate(lengths)
        }

        def generate_with_limit(request: Request) -> Any:
            return generate(replace(request, max_tokens=lengths_by_seed[request.seed]))

        return await super().run_group(spec, generate_with_limit, *arguments, **keywords)
