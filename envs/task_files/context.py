"""The columns that precede the question in a prompt, such as a passage."""

import json
import re
from collections.abc import Callable
from typing import Any

from envs.task_files.cells import Row, is_blank

_CONTEXT_COLUMNS = frozenset(
    {"context", "passage", "body", "text", "article", "story", "paragraph", "document", "premise", "sentence", "table"}
)
_MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio"})


def prepend_context(prompt: str, unused_cells: Row, warn: Callable[[str], None]) -> str:
    """Return `prompt` after the context columns among `unused_cells`. Call `warn` for other text that it omits."""
    parts = []
    for name, cell in unused_cells.items():
        if is_blank(cell):
            continue
        if name in _MEDIA_COLUMNS:
            raise ValueError(
                f"the column {name} is a part of the question, but prompts must be text. "
                "To omit it, name the prompt's columns with --env.columns.prompt"
            )
        if not (name in _CONTEXT_COLUMNS or _is_prose(cell)) or (text := format_context(cell)) in prompt:
            continue
        # A `text` that contains the prompt is usually the rendered example, with its answer.
        if name in _CONTEXT_COLUMNS and not (name == "text" and _strip_punctuation(prompt) in _strip_punctuation(text)):
            parts.append(text)
        else:
            warn(
                f"The column {name} is not in the prompt. If the question needs it, list the prompt's columns, as in "
                f"--env.columns.prompt {name}+question"
            )
    return "\n\n".join([*parts, prompt])


def format_context(cell: Any) -> str:
    """Return `cell` as text: a list of strings as lines, and any other structure as JSON."""
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return "\n".join(cell)
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell).strip()


def _is_prose(cell: object) -> bool:
    """Return whether `cell` is a structure or a string of several words, unlike an id or a label."""
    return cell.count(" ") > 2 if isinstance(cell, str) else isinstance(cell, list | dict)


def _strip_punctuation(text: str) -> str:
    return re.sub(r"\W+", "", text).casefold()
