"""The generator of the table in docs/settings.md, from the settings models."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from envs.support.settings_model import ADJUSTABLE
from trainer.settings import TrainSettings

PAGE_PATH = Path(__file__).parents[1] / "docs" / "settings.md"
TABLE_HEADER = "| Setting | Default | Meaning |\n|---|---|---|\n"


def generate_rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    fields = sorted(model.model_fields.items(), key=lambda pair: isinstance(pair[1].default, BaseModel))
    for name, field in fields:
        if isinstance(default := field.get_default(call_default_factory=True), BaseModel):
            yield from generate_rows(type(default), f"{prefix}{name}.")
        else:
            value = default if isinstance(default, str) else json.dumps(default)
            default_cell = "" if default in (None, [], {}) else f"`{value}`"
            description = f"{field.description}" + " *Adjustable.*" * (ADJUSTABLE in field.metadata)
            yield f"| `{prefix}{name}` | {default_cell} | {description} |\n"


def render_page() -> str:
    introduction, _, remainder = PAGE_PATH.read_text().partition(TABLE_HEADER)
    return (
        introduction
        + TABLE_HEADER
        + "".join(generate_rows(TrainSettings))
        + "".join(remainder.partition("\n\n")[1:])[1:]
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
