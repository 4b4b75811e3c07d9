"""The examples in docs/migrating.md. A tiny model replaces the real one, in a directory of its name."""

import json
import shlex
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from doc_examples import extract_code_blocks
from processes import read_records
from reward_groups import get_rewards, run_group

from rollout.dump.reader import read_rows
from rollout_cli.main import app

SMALL_RUN = "--steps 1 --trainer.groups-per-step 2 --sampling.max-tokens 1 --policy.backend embedded"
BOX_COUNTS = {"train": (2, 3), "test": (4,)}
REWARDS_SOURCE = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, ground_truth) == ("openai/gsm8k", str(6 * extra_info["index"]))
    return float(solution_str.endswith("#### " + ground_truth))

def format_reward(completions, **kwargs):
    return [float("####" in completion[0]["content"]) for completion in completions]
"""


@pytest.fixture(autouse=True)
def write_example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_rewards.py").write_text(REWARDS_SOURCE)
    Path("gsm8k").mkdir()
    for split in BOX_COUNTS:
        write_datasets(split)


def write_datasets(split):
    verl_rows, trl_rows = [], []
    for count in BOX_COUNTS[split]:
        question, gold = f"A box holds 6 pens. How many pens are in {count} boxes?", str(6 * count)
        trl_rows.append(
            {"prompt": [{"role": "user", "content": question}], "answer": f"6 * {count} = {gold}\n#### {gold}"}
        )
        verl_rows.append(
            {
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": f'{question} Write the answer after "####".'}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": gold},
                "extra_info": {"split": split, "index": count, "question": question, "answer": trl_rows[-1]["answer"]},
            }
        )
    pq.write_table(pa.Table.from_pylist(verl_rows), f"gsm8k/{split}.parquet")
    Path(f"gsm8k/{split}.jsonl").write_text("\n".join(map(json.dumps, trl_rows)))


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("index", "name"), [(0, "verl"), (1, "trl")])
def test_documented_command_trains_and_evaluates(index, name):
    tiny.save_model("Qwen/Qwen2.5-1.5B-Instruct")
    command = extract_code_blocks("docs/migrating.md", "sh")[index].replace("\\\n", " ")
    app(shlex.split(f"{command} {SMALL_RUN}")[1:], exit_on_error=False)

    out = Path("runs", name)
    rows = list(read_rows(out))
    assert (len(rows), {row["metadata"]["turns"] for row in rows}) == (2 * 12, {1})
    assert {row["messages"][0]["role"] for row in rows} == {"user" if name == "verl" else "system"}
    assert [record["step"] for record in read_records(out / "eval.jsonl")] == [0, 1]
    assert json.loads((out / "eval/step-000001/eval.json").read_text())["guesses"]["pass@1"] == "24"


@pytest.mark.usefixtures("cluster")
def test_documented_reward_functions_score_a_training_step(tiny_model):
    Path("rewards.toml").write_text(extract_code_blocks("docs/migrating.md", "toml")[0])
    command = extract_code_blocks("docs/migrating.md", "sh")[2]
    app(
        shlex.split(f"{command} rewards.toml {SMALL_RUN} --policy.model {tiny_model} --out run")[1:],
        exit_on_error=False,
    )

    [metrics] = read_records(Path("run/metrics.jsonl"))
    assert [metrics[name] for name in ("failed_groups", "reward/grader", "reward/format_reward")] == [0, 0, 0]


def test_documented_reward_functions_give_their_weighted_scores(tmp_path):
    [row, _] = pq.read_table("gsm8k/train.parquet").to_pylist()
    env = tomllib.loads(extract_code_blocks("docs/migrating.md", "toml")[0])["env"]
    grader = extract_code_blocks("docs/migrating.md", "sh")[2].split()[-1]
    group = run_group(tmp_path, [["#### 12"], ["#### 13"], ["12"]], row, grader=grader, **env)
    assert get_rewards(group) == pytest.approx([1.2, 0.2, 0])
