"""Tasks, their splits, and writing them to a file."""

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from envs.errors import InputError
from envs.messages import Message, encode_message
from envs.support.atomic_write import write_atomically

FIELDS = ("task_id", "split", "domain", "difficulty", "prompt", "gold", "grader")
HELD_OUT_SPLITS = (
    *("test", "validation", "val", "valid", "dev", "eval"),
    *("testing", "test_set", "holdout", "heldout", "held_out", "held-out", "evaluation"),
)
"""The usual names, in order of preference, for choosing among a server's splits. `is_held_out` accepts more."""
_MAX_LABEL_COUNT = 4
_SPLIT_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_PATTERNS = [
    (kind, re.compile(rf"\b({words})(s|set|split|data|mini)?\b"))
    for kind, words in (
        ("test", "(?<!not )(?<!non )(hold|held) ?out"),
        ("train", "train|training|no[nt]? (test|val|valid|validation|dev|eval)|dev ops"),
        ("test", "test|testing|devtest"),
        ("validation", "val|valid|validate|validation|dev|devel|development|eval|evaluation"),
    )
]
"""Each kind of split with a pattern for complete words of its name. The first match wins."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    task_id: str
    split: str = "train"
    domain: str = "general"
    difficulty: str = "unrated"
    prompt: str
    """The last user message before the first completion."""
    gold: str | None = None
    alternatives: tuple[str, ...] = field(default=(), repr=False)
    """The answers that are correct besides `gold`."""
    grader: dict[str, Any] | None = None
    """The grader's `type` and its parameters."""
    history: tuple[Message, ...] = ()
    """The messages before the prompt, if the task is a conversation."""
    extra: dict[str, Any] = field(default_factory=dict)
    """The columns that only its environment reads."""
    is_free_text: bool = field(default=False, compare=False, repr=False)
    """Whether the task is from a file that is not in Quant Desk's format, so that its default reply format is text."""
    label: str = field(default="", repr=False)
    """The label of the task's environment, in a mixture."""
    row: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """The source's row as it is stored there, if `env.rewards` or `env.grader` is set. Read it with `get_row`."""

    def get_row(self) -> dict[str, Any]:
        """Return `row`, or for a generated task its fields, with the keys of an `extra` object as columns."""
        row = self.to_dict() if self.row is None else self.row
        return (row["extra"] if isinstance(row.get("extra"), dict) else {}) | row

    def build_prompt_messages(self, system_prompt: str) -> list[Message]:
        """Return the initial messages. `system_prompt` and the task's system messages are merged, in that order."""
        task_system_prompts = [message.content for message in self.history if message.role == "system"]
        system = "\n\n".join(filter(None, [system_prompt, *task_system_prompts]))
        other_messages = [message for message in self.history if message.role != "system"]
        return [*[Message("system", system)] * bool(system), *other_messages, Message("user", self.prompt)]

    def to_dict(self) -> dict[str, Any]:
        """Return the task as a task file row. `extra` stays nested, so that its keys cannot collide with fields."""
        optional = {"history": [encode_message(message, "task") for message in self.history], "extra": self.extra}
        if self.alternatives:
            optional["gold"] = {"target": [self.gold, *self.alternatives]}
        return {name: getattr(self, name) for name in FIELDS} | {key: value for key, value in optional.items() if value}


def add_seed(task: Task) -> Task:
    """Return `task` without empty extras and with an integer `extra["seed"]`, derived from the task if absent."""
    extra = {name: value for name, value in task.extra.items() if value not in (None, "")}
    extra.setdefault("seed", _derive_seed(task.task_id, task.prompt, extra))
    for name in extra.keys() & {"seed", "index"}:
        try:
            extra[name] = int(str(extra[name]).removesuffix(".0"))
        except ValueError:
            raise ValueError(f"{name} must be an integer, got {extra[name]!r:.60}") from None
    return replace(task, extra=extra)


def has_derived_seed(task: Task) -> bool:
    """Return whether `add_seed` derived `task.extra["seed"]`, by repeating the derivation."""
    items = [item for item in task.extra.items() if item[0] != "seed"]
    # After `add_seed`, a row without an id is assigned one, and OpenEnv prepends labels to `extra`.
    return any(
        task.extra.get("seed") == _derive_seed(task_id, task.prompt, dict(items[start:]))
        for task_id in (task.task_id, "")
        for start in range(min(len(items), _MAX_LABEL_COUNT) + 1)
    )


def _derive_seed(task_id: str, prompt: str, extra: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([task_id, prompt, extra], default=str).encode())


def partition_by_split(tasks: Sequence[Task]) -> tuple[list[Task], list[Task], list[Task]]:
    """Return the training, validation and test `tasks`. If one of the last two is empty, the other replaces it."""
    training, validation, test = (
        [task for task in tasks if classify_split(task.split) == kind] for kind in ("train", "validation", "test")
    )
    return training, validation or test, test or validation


def is_held_out(split: str) -> bool:
    return classify_split(split) != "train"


@lru_cache(maxsize=1024)
def classify_split(split: str) -> str:
    """Return `train`, `validation` or `test` for the name `split`."""
    words = " ".join(_SPLIT_WORD.findall(split)).lower()
    # `fullmatch` handles irregular capitalization, such as "tEST".
    return next(
        (kind for kind, pattern in _SPLIT_PATTERNS if pattern.search(words) or pattern.fullmatch(split.lower())),
        "train",
    )


def write_tasks(tasks: Iterable[Task], path: Path) -> int:
    """Stream `tasks` to `path` as JSON Lines, replacing it atomically, and return their count."""
    count = 0
    try:
        with write_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8", newline="\n") as file:
            for task in tasks:
                file.write(_format_line(task))
                count += 1
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    return count


def has_same_tasks(path: Path, tasks: Iterable[Task]) -> bool:
    """Return whether `path` has the bytes that `write_tasks` would write for `tasks`."""
    with path.open("rb") as file:
        return all(stored == line for stored, line in zip_longest(file, map(str.encode, map(_format_line, tasks))))


def _format_line(task: Task) -> str:
    return json.dumps(task.to_dict(), ensure_ascii=False) + "\n"
