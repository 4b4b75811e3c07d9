"""The mapping from a task file's columns to the fields of a task."""

import json
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from envs.errors import InputError
from envs.messages import Message, decode_messages
from envs.support.json_io import parse_json
from envs.task_files import choices
from envs.task_files.cells import (
    Row,
    convert_golds,
    convert_to_text,
    get_cell,
    is_blank,
    normalize_row,
    parse_aliases,
    parse_container,
    reject_spreadsheet_error,
)
from envs.task_files.context import format_context, prepend_context
from envs.task_files.gold_conventions import GOLD_SUFFIXES, GoldConventions, GoldSample
from envs.tasks import Task, is_held_out

type Inference = Literal["none", "verl", "questions"]
"""The layouts that are recognized besides `DEFAULT_COLUMN_NAMES`: none, verl's, or also those of question sets."""

DEFAULT_COLUMN_NAMES = {
    "task_id": ("task_id", "task id", "task-id", "taskid", "id"),
    "split": ("split",),
    "domain": ("domain",),
    "difficulty": ("difficulty",),
    "prompt": ("prompt", "question", "problem", "instruction", "input", "task", "query"),
    "messages": ("messages", "conversations"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "gold": ("gold", "answer"),
    "grader": ("grader",),
    "choices": (),
}
_VERL_NAMES = {"gold": ("reward_model.ground_truth",), "split": ("extra_info.split",), "domain": ("data_source",)}
_QUESTION_NAMES = _VERL_NAMES | {
    "gold": (
        *_VERL_NAMES["gold"],
        *("ground_truth", "final_answer", "final answer", "expected_answer", "correct_answer", "correct answer"),
        *("answerkey", "answer_key", "answer_index", "correct_option", "correct", "cop", "golden_answers", "answers"),
        *("target", "solution", "label"),
    ),
    "prompt": ("question_stem", "question_text", "problem_statement", "goal", "ctx", "sentence", "chosen"),
    "choices": ("choices", "options", "endings", "answer_choices", "question.choices"),
}
_INFERRED_NAMES: dict[Inference, Mapping[str, Sequence[str]]] = {
    "none": {},
    "verl": _VERL_NAMES,
    "questions": _QUESTION_NAMES,
}
"""The columns that supply a field if the row has none of its default names. They also remain in `Task.extra`."""
_LABEL_FIELDS = ("task_id", "split", "domain", "difficulty")
_PROMPT_PART_COLUMNS = ("context", "passage", "choices", "options")
"""Columns that are not prompts, but without which the row's prompt is incomplete."""
_NON_PROMPT_COLUMNS = frozenset(
    {*_QUESTION_NAMES["gold"], "answer", "explanation", "rationale", "output", "response", "completion", "rejected"}
    | {"chosen", "reward_model", "extra_info", "extra", "metadata", "answer_aliases"}
)

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    """The lookups that depend only on a row's column names, computed once for all rows that share them."""

    columns: dict[str, list[str]]
    """The default or mapped columns of each field."""
    inferred_columns: dict[str, list[str]]
    label_fields: list[str]
    """The id and label fields that have a column."""
    context_names: list[str]
    """The columns that may be a part of the question."""
    may_have_options: bool


class ColumnMapping:
    def __init__(
        self, overrides: Mapping[str, str], requires_prompts: bool = True, inference: Inference = "questions"
    ) -> None:
        """Map fields to the columns in `overrides`: "" for none, or for the prompt and choices a list like "a+b"."""
        if unknown := overrides.keys() - DEFAULT_COLUMN_NAMES.keys():
            fields = ", ".join(DEFAULT_COLUMN_NAMES)
            raise InputError(f"env.columns has no field {min(unknown)!r:.60}; the fields are {fields}")
        gold_name, colon, suffix = overrides.get("gold", "").lower().rpartition(":")
        self.gold_suffix = suffix.strip() if colon and suffix.strip() in GOLD_SUFFIXES else None
        if self.gold_suffix:
            if not gold_name.strip():
                raise InputError(f"env.columns.gold must name a column, as in answer:{suffix}, got ':{suffix}'")
            overrides = {**overrides, "gold": gold_name}
        self._overrides = {
            field: [name.strip().lower() for name in (text.split("+") if field in ("prompt", "choices") else [text])]
            for field, text in overrides.items()
        }
        self._overrides = {field: list(filter(None, names)) for field, names in self._overrides.items()}
        mapped_names = {name for names in self._overrides.values() for name in names}
        defaults, self._inferred_names = (
            {
                field: [name for name in table.get(field, ()) if name not in mapped_names and field not in overrides]
                for field in DEFAULT_COLUMN_NAMES
            }
            for table in (DEFAULT_COLUMN_NAMES, _INFERRED_NAMES[inference])
        )
        self._is_prompt_mapped = bool(self._overrides.get("prompt") or self._overrides.get("messages"))
        if self._is_prompt_mapped:
            defaults.update(prompt=[], messages=[])
            self._inferred_names["prompt"] = []
        self._names = defaults | self._overrides
        self.inference = inference
        self._completes_prompt = inference == "questions" and not self._is_prompt_mapped
        has_parts = inference != "questions" and not self._is_prompt_mapped
        self._part_names = set(_PROMPT_PART_COLUMNS) - mapped_names if has_parts else set()
        self._mapped_names, self._warnings = mapped_names, set[str]()
        self.prompt_names = [*self._names["prompt"], *self._names["messages"]]
        self.gold_names = self._names["gold"]
        self.requires_prompts = requires_prompts
        self.inferred_gold_names = self._inferred_names["gold"]
        tables = (self._names, self._inferred_names)
        self.all_names = {name for table in tables for names in table.values() for name in names} | {"seed", "index"}
        header_names = [*self.prompt_names, *self._inferred_names["prompt"]] if requires_prompts else self.all_names
        self.header_names = {*header_names, *(name.partition(".")[0] for name in header_names)}
        """The column names that identify a table's header line."""
        self._get_layout = lru_cache(maxsize=64)(self._build_layout)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def check_mapped_columns(self, row: Row) -> None:
        """Raise `ValueError` if a column that `env.columns` names is not in `row`."""
        column_names = self._expand_row(row)
        for field, names in self._overrides.items():
            if missing := [name for name in names if name not in column_names]:
                raise ValueError(f"env.columns.{field} is {missing[0]!r}, but the columns are {list(row)!r:.200}")

    def format_no_prompt_error(self, column_names: Collection[str]) -> str:
        return (
            f"no prompt: no value in {', '.join(self.prompt_names)}; the columns are {list(column_names)!r:.200}. "
            "Name another with --env.columns.prompt NAME"
        )

    def create_conventions(self, read_rows: Callable[[], Iterable[Row]]) -> GoldConventions:
        """Return the gold conventions of the source whose rows `read_rows` returns."""
        return GoldConventions(self.gold_suffix, lambda: self._sample_golds(read_rows()))

    def check_prepared_gold(self, task: Task, conventions: GoldConventions) -> None:
        """Raise `ValueError` if the default grader may misread the gold that the environment extracted for `task`."""
        if task.gold and "," in task.gold and task.grader == {"type": "exact"} and self.inference != "none":
            conventions.reject_decimal_comma(task.gold, task.prompt)

    def build_task(self, row: Row, conventions: GoldConventions, split: str = "train") -> Task:
        """Return the task of the normalized `row`, with an empty id if it has none. Raise `ValueError` if invalid.

        `conventions` are those of the row's source. `split` applies if `row` has none.
        """
        remaining = self._expand_row(row)
        layout = self._get_layout(tuple(remaining))
        gold_cell, golds = self._pop_golds(remaining, layout, lambda: conventions.has_word_lists)
        gold, alternatives = golds[0] if golds else None, golds[1:]
        options, option_names = self._find_options(remaining, layout, gold)
        history, prompt = self._pop_prompt(remaining, layout, option_names if options else (), row)
        labels: dict[str, Any] = {"task_id": "", "split": split if self._names["split"] else "train"}
        for field in layout.label_fields:
            name, label = _pop_field(remaining, layout, field)
            # verl ignores `extra_info.split`, so a test file may have any value there.
            if label is not None and not (name in self._inferred_names["split"] and is_held_out(split)):
                text = convert_to_text(field, label).strip()
                labels[field] = text if field == "task_id" else sys.intern(text)
        grader_cell = _pop_field(remaining, layout, "grader")[1]
        grader = None if grader_cell is None else _parse_grader_spec(grader_cell)
        if self.inference != "none" and grader != {"type": "string"}:
            reject_spreadsheet_error("the prompt", prompt)
            reject_spreadsheet_error("gold", gold or "")
            if prompt.lower().rstrip(":") in ("total", "totals", "grand total"):
                raise ValueError(f"the prompt is {prompt!r}, so this is a spreadsheet's total row; remove it")
        if self._completes_prompt:
            unused_cells = {
                name: remaining[name] for name in layout.context_names if name in remaining and name not in option_names
            }
            prompt = prepend_context(prompt, unused_cells, self.warn_once)
        if options:
            # A named grader defines the form of the answer, so its gold is used as written.
            prompt = choices.append_options(prompt, options, requests_letter=grader is None)
            if gold is not None and grader is None:
                letters = {
                    choices.find_gold_letter(options, text.strip(), lambda: conventions.notations) for text in golds
                }
                if len(letters) > 1:
                    raise ValueError(f"gold must denote one option, got {golds!r:.60}; name the task's grader")
                gold, alternatives = letters.pop(), []
        elif option_names and (text := format_context(get_cell(row, option_names[0]))) not in prompt:
            prompt += f"\n\n{text}"
        if isinstance(gold_cell, bool) and not (options or grader) and self.inference == "questions":
            alternatives = ["yes" if gold_cell else "no"]
        if isinstance(remaining.get("extra"), dict):
            remaining.update(remaining.pop("extra"))
        return Task(
            prompt=prompt,
            gold=gold,
            alternatives=tuple(text for text in dict.fromkeys(alternatives) if text != gold) if alternatives else (),
            grader=grader,
            history=tuple(history),
            extra=remaining,
            **labels,
        )

    def _sample_golds(self, rows: Iterable[Row]) -> Iterator[GoldSample]:
        for row in rows:
            with suppress(ValueError):  # `build_task` reports an invalid row.
                remaining = self._expand_row(normalize_row(row))
                layout = self._get_layout(tuple(remaining))
                cell, golds = self._pop_golds(remaining, layout, lambda: False)
                if golds:
                    yield GoldSample(cell, golds[0].strip(), self._find_options(remaining, layout, golds[0])[0])

    def _build_layout(self, names: tuple[str, ...]) -> _Layout:
        columns = {field: [name for name in candidates if name in names] for field, candidates in self._names.items()}
        inferred_columns = {
            field: [name for name in candidates if name in names or name.partition(".")[0] in names]
            for field, candidates in self._inferred_names.items()
        }
        unmapped_names = tuple(name for name in names if name not in self._mapped_names)
        return _Layout(
            columns,
            inferred_columns,
            [field for field in _LABEL_FIELDS if columns[field] or inferred_columns[field]],
            [name for name in unmapped_names if name not in _NON_PROMPT_COLUMNS],
            bool(self._mapped_names or inferred_columns["choices"] or choices.has_option_columns(names)),
        )

    def _expand_row(self, row: Row) -> Row:
        """Return a copy of `row` with a column for each nested value that `env.columns` names."""
        expanded = dict(row)
        for name in self._mapped_names:
            with suppress(KeyError):
                expanded[name] = get_cell(row, name)
        return expanded

    def _pop_golds(self, row: Row, layout: _Layout, has_word_lists: Callable[[], bool]) -> tuple[Any, list[str]]:
        """Remove the gold's cell from `row`. Return it, and a list of the gold and its alternatives."""
        name, value = _pop_field(row, layout, "gold")
        # In TRL's unpaired preference layout, `label` rates the completion.
        if value is None or (name == "label" and name in row and "completion" in row):
            return None, []
        if isinstance(value, list | dict) and "." not in name:
            row[name] = value  # A custom grader may need the structure.
        if self.inference != "none" and ("answers" in name or self.gold_suffix == "any"):
            value = parse_container(value) or value  # A table has the list as text.
        elif name in _VERL_NAMES["gold"] and isinstance(value, str) and value.startswith('["'):
            value = parse_container(value)  # Skywork-OR1 has a JSON list of strings as text.
        golds = convert_golds(name, value, self.gold_suffix, has_word_lists)
        return value, golds + parse_aliases(row, "answer_aliases") if "answer_aliases" in row else golds

    def _find_options(self, row: Row, layout: _Layout, gold: str | None) -> tuple[choices.Options, Sequence[str]]:
        """Return the options of `row` and their columns. For options in one unstructured text, only its column."""
        if not layout.may_have_options:
            return {}, ()
        if "choices" in self._overrides:
            names = [name for name in self._overrides["choices"] if name in row]
        elif self.inference == "questions":
            # A list of options may also be named as a part of the prompt.
            names = [name for name in _QUESTION_NAMES["choices"] if name in self.prompt_names and name in row]
            if not (names := names[:1] or list(filter(None, _find_inferred_cell(row, layout, "choices")[:1]))):
                unmapped = {name: cell for name, cell in row.items() if name not in self._mapped_names}
                return choices.find_column_options(unmapped, gold)
        else:
            return {}, ()
        cells = [get_cell(row, name) for name in names]
        if all(map(is_blank, cells)):
            return {}, ()
        return choices.parse_options(cells[0] if len(cells) == 1 else cells), names

    def _pop_prompt(
        self, row: Row, layout: _Layout, option_names: Collection[str], column_names: Collection[str]
    ) -> tuple[list[Message], str]:
        """Remove the history and the prompt from `row`, and return them. An error lists `column_names`."""
        names = layout.columns["prompt"] + layout.columns["messages"]
        cells = {name: row.pop(name) for name in names if name in row and name not in option_names}
        if not cells:
            name, cell = _find_inferred_cell(row, layout, "prompt")
            if name and (name != "chosen" or isinstance(cell, list)):  # A `chosen` string includes the answer.
                cells = {name: row.pop(name)}
        candidates = {
            name: self._parse_prompt_cell(name, value) for name, value in cells.items() if not is_blank(value)
        }
        if not (candidates or self.requires_prompts):
            return [], ""
        if not candidates:
            raise ValueError(self.format_no_prompt_error(column_names))
        part_names = [name for name in self._part_names if not is_blank(row.get(name))]
        if len(candidates) == 1 and not part_names:
            [(history, prompt)] = candidates.values()
        else:
            history, prompt = self._merge_prompts(candidates, part_names, column_names)
        if (cell := _pop_field(row, layout, "system")[1]) is None:
            initial_messages = []
        else:
            system_message = Message("system", convert_to_text("system", cell))
            initial_messages = [system_message] * (system_message not in history)
        if (cell := _pop_field(row, layout, "history")[1]) is not None:
            initial_messages += decode_messages("history", cell)
        return initial_messages + history, prompt

    def _merge_prompts(
        self, candidates: dict[str, tuple[list[Message], str]], part_names: list[str], column_names: Collection[str]
    ) -> tuple[list[Message], str]:
        """Return the one of `candidates` that includes the others, or their concatenation if that is intended."""
        history, prompt = max(candidates.values(), key=lambda pair: (len(pair[0]), len(pair[1])))
        can_join = self._is_prompt_mapped or list(candidates) == ["instruction", "input"]
        if can_join and not history and not part_names:
            return [], "\n\n".join(text for _, text in candidates.values())
        included_texts = {prompt.strip(), *(message.content.strip() for message in history)}
        if part_names or any(text.strip() not in included_texts for _, text in candidates.values()):
            names = [name for name in column_names if name in candidates or name in part_names]
            raise ValueError(
                f"the columns {' and '.join(names)} may each contain a part of the prompt. Choose with "
                f"--env.columns.prompt {next(iter(candidates))}, or join texts by naming {'+'.join(names)}"
            )
        return history, prompt

    def _parse_prompt_cell(self, name: str, value: Any) -> tuple[list[Message], str]:
        is_one_of_several = len(self._overrides.get("prompt", ())) > 1
        if is_one_of_several and isinstance(value, list | dict) and not _is_conversation(value):
            return [], format_context(value)
        if isinstance(value, list) or name in self._names["messages"] or name in DEFAULT_COLUMN_NAMES["messages"]:
            return _split_conversation(name, value)
        if isinstance(value, dict) and "stem" in value:  # AI2's layout, as in ARC and CommonsenseQA.
            value = value["stem"]
        return [], convert_to_text(name, value)


def _pop_field(row: Row, layout: _Layout, field: str) -> tuple[str, Any]:
    """Remove the first non-blank cell of `row` among the columns of `field`, and return its name and value."""
    if not (names := layout.columns[field]):
        return _find_inferred_cell(row, layout, field) if layout.inferred_columns[field] else ("", None)
    for name in names:
        if not is_blank(value := row.pop(name, None)):
            return name, value
    return "", None


def _find_inferred_cell(row: Row, layout: _Layout, field: str) -> tuple[str, Any]:
    for name in layout.inferred_columns[field]:
        try:
            if not is_blank(value := get_cell(row, name)):
                return name, value
        except KeyError:
            continue
    return "", None


def _is_conversation(cell: list[Any] | dict[str, Any]) -> bool:
    return all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in cell)


def _split_conversation(column: str, value: object) -> tuple[list[Message], str]:
    """Return the history and the prompt in `value`. Drop the turns after the prompt, which the policy generates.

    `value` has OpenAI's messages, or ShareGPT's `from` and `value`.
    """
    match value:
        case [{"role": "user", "content": str(prompt), **other_fields}] if prompt.strip() and not other_fields:
            return [], prompt  # The most common case needs no decoding.
    messages = decode_messages(column, value)
    prompt_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if prompt_index is None or not messages[prompt_index].content.strip():
        raise ValueError(f"{column}: the last user message is missing or empty")
    later_system_messages = [message for message in messages[prompt_index:] if message.role == "system"]
    return [*messages[:prompt_index], *later_system_messages], messages[prompt_index].content


def _parse_grader_spec(grader: object) -> dict[str, Any]:
    if isinstance(grader, str):
        try:
            grader = parse_json(grader) if grader.lstrip().startswith("{") else {"type": grader.strip().lower()}
        except ValueError as error:
            raise ValueError(f"grader: {error}") from None
    if not isinstance(grader, dict):
        raise ValueError(f'grader must be an object such as {{"type": "int"}} or a type name, got {grader!r:.60}')
    # Table exports give every grader every parameter, as null. The round trip leaves plain floats.
    return {name: value for name, value in json.loads(json.dumps(grader, default=str)).items() if value is not None}
