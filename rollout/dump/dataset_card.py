"""The dataset card, whose front matter tells `datasets` and the Hub how to load the dump."""

import json
from collections import Counter, defaultdict
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import yaml

from envs.settings import EnvSettings
from rollout.dump.rows import has_agent_failure, list_branches
from rollout.dump.schema import Row
from rollout.metrics import RunningMeans
from rollout.run.directory import Run

_DTYPES = {str: "string", int: "int64", float: "float64", bool: "bool", dict: "json"}
_AGENT_TEXT = """
In an agent's row, `messages` and `tools` are the conversation of its final answer. `agent` has the graded `reply`, the
other conversations (`branches`, numbered from 1), and the branch and message index of each sampled message
(`turn_branches`, `turn_message_indices`). Any other assistant message is context, which the agent may have written.
"""


def _derive_feature(annotation: Any) -> Any:
    """Return the `datasets` feature of the type `annotation`: a dtype name, or a `list` or `struct` mapping."""
    if is_typeddict(annotation):
        features = {name: _derive_feature(field_type) for name, field_type in get_type_hints(annotation).items()}
        fields = [
            {"name": name, **({"dtype": feature} if isinstance(feature, str) else feature)}
            for name, feature in features.items()
        ]
        return {"struct": fields}
    if dtype := _DTYPES.get(get_origin(annotation) or annotation):
        return dtype
    element_feature = _derive_feature(get_args(annotation)[0])
    return element_feature if isinstance(annotation, UnionType) else {"list": element_feature}  # All are nullable.


# If `datasets` infers the features from the first shard, it fails on a later one that has a tool call or an error.
_FEATURES = _derive_feature(Row)["struct"]


class DumpTotals:
    """Running totals over the committed rows."""

    def __init__(self) -> None:
        self.row_count = self.completed_count = self.tool_call_count = self.agent_row_count = self.branch_count = 0
        self.means, self.label_rewards = RunningMeans(), RunningMeans()
        self.label_row_counts: Counter[str] = Counter()
        self.verified_labels: set[str] = set()
        """The labels of the agents that have finished an episode without an error."""
        self.usage: dict[str, Any] = defaultdict(int)
        self.tool_names: dict[str, None] = {}

    def add_row(self, row: Row) -> None:
        metadata = row["metadata"]
        self.row_count += 1
        self.completed_count += metadata["completed"]
        self.tool_call_count += metadata["tool_calls_count"]
        self.means.add_values([("reward", metadata["reward"])])
        for name, amount in row["usage"].items():
            self.usage[name] += amount
        if label := metadata.get("label"):
            self.label_row_counts[label] += 1
            self.label_rewards.add_values([(label, metadata["reward"])])
        if agent := row.get("agent"):
            self.agent_row_count += 1
            self.branch_count += len(agent["branches"])
            if not has_agent_failure(row):
                self.verified_labels.add(label or "")
        for branch in list_branches(row):
            for tool in branch["tools"]:
                self.tool_names[tool["function"]["name"]] = None


def format_dataset_card(run: Run, totals: DumpTotals) -> str:
    settings = run.settings
    configs: list[dict[str, Any]] = [
        {"config_name": "default", "default": True, "data_files": _make_data_files("data")}
    ]
    if settings.traces:
        configs.append({"config_name": "preview", "data_files": _make_data_files("traces")})
    features = [field for field in _FEATURES if totals.agent_row_count or field["name"] in Row.__required_keys__]
    usage = totals.usage
    counts = {
        "Rows": f"{totals.row_count:,}",
        "Completed": f"{totals.completed_count:,}",
        "Scored": f"{totals.means.counts['reward']:,}",
        "Mean reward": _format_mean(totals.means, "reward"),
        "Tool calls": f"{totals.tool_call_count:,}",
        "Prompt tokens": f"{usage['prompt_tokens']:,}",
        "Completion tokens": f"{usage['completion_tokens']:,}",
        "Reasoning tokens": f"{usage['reasoning_tokens']:,}",
        "Cost of these rows": f"{usage['cost']:,.4f}",
    }
    if totals.agent_row_count:
        counts["Branches besides the main conversations"] = f"{totals.branch_count:,}"
    for label, row_count in sorted(totals.label_row_counts.items()):
        counts[f"Rows of `{label}`"] = f"{row_count:,}"
        counts[f"Mean reward of `{label}`"] = _format_mean(totals.label_rewards, label)
    # `datasets` keys its cache on the front matter and the directory's name, so the former must identify the rows.
    description = "; ".join([run.id, *(f"{name}: {value}" for name, value in counts.items())])
    front_matter = {
        "task_categories": ["text-generation"],
        "tags": ["synthetic", "agent-traces"],
        "configs": [config | {"description": description} for config in configs],
        "dataset_info": [{"config_name": "default", "features": features}],
    }
    # JSON escapes newlines, so a user-provided string cannot close the Markdown code block.
    generation = {
        "model": settings.policy.model,
        "reasoning_effort": settings.policy.reasoning_effort,
        "tools": list(totals.tool_names),
        "env": _describe_environment(settings.env),
        "sampling": settings.sampling.model_dump(mode="json"),
        "group_size": settings.group_size,
        "seed": settings.seed,
    }
    preview = "\nThe `preview` configuration holds the same episodes as trace files; loading it needs `teich`.\n"
    table = "\n".join(f"| {name} | {value} |" for name, value in counts.items())
    return f"""---
{yaml.dump(front_matter, Dumper=yaml.CSafeDumper, sort_keys=False)}---

# Episodes of {run.id}

A language model wrote the assistant's side of these episodes, and rollout-service recorded them. A row is one episode,
with the keys `prompt`, `tools`, `messages`, `metadata` and `usage`. `reasoning_content` is there only where the model
reasoned. Tool calls stand in the assistant's message, and their results in `tool` messages.
{_AGENT_TEXT if totals.agent_row_count else ""}
```python
from datasets import load_dataset

rows = load_dataset("path/to/this/folder", split="train")
```
{preview * settings.traces}
| Contents | |
|---|---|
{table}

## How they were made

```json
{json.dumps(generation, indent=2)}
```

`run.json` has every setting.
"""


def _describe_environment(env: EnvSettings) -> dict[str, Any]:
    if env.mixture:
        return {"mixture": [_describe_environment(component) for component in env.components.values()]}
    return env.model_dump(mode="json", include={"label", "weight", "name", "reply", "attempts", "system_prompt"})


def _format_mean(means: RunningMeans, name: str) -> str:
    return f"{means.compute_means()[name]:.4f}" if means.counts[name] else "none"


def _make_data_files(directory: str) -> list[dict[str, str]]:
    return [{"split": "train", "path": f"{directory}/*.jsonl"}]
