import os
import shlex
import subprocess

import pytest
import yaml
from repository import ROOT

from rollout.cluster.placement import plan_placement
from rollout_cli.config import load_settings
from rollout_cli.main import app
from trainer.settings import TrainSettings

CONFIGS = ROOT / "configs"
PARAMETER_BILLIONS = {
    "Qwen/Qwen2.5-1.5B-Instruct": 1.54,
    "Qwen/Qwen2.5-7B-Instruct": 7.62,
    "Qwen/Qwen2.5-32B-Instruct": 32.8,
}


def test_laptop_config_equals_defaults():
    assert load_settings(TrainSettings, CONFIGS / "laptop.toml").model_dump() == TrainSettings().model_dump()


@pytest.mark.parametrize(("name", "node_gpus"), [("one-gpu", [1]), ("one-node", [8]), ("multi-node", [0, 8, 8, 8])])
def test_gpu_config_uses_all_gpus_and_leaves_third_of_memory_free(name, node_gpus):
    settings = load_settings(TrainSettings, CONFIGS / f"{name}.toml")
    placement = plan_placement(settings.policy, settings.trainer.ranks, node_gpus, cores=64)
    assert (placement.backend, placement.gpus) == ("vllm", sum(node_gpus))
    billions = PARAMETER_BILLIONS[settings.policy.model]
    assert 18 * billions < 80 * placement.learner.gpus * placement.ranks * 2 / 3
    assert 2 * billions < 80 * placement.policy.gpus * 2 / 3


def test_rayjob_has_gpus_that_its_config_needs():
    job = yaml.safe_load((CONFIGS / "rayjob.yaml").read_text())["spec"]
    _, script, config, *_ = job["entrypoint"].split()
    assert (CONFIGS.parent / script).is_file()
    settings = load_settings(TrainSettings, CONFIGS.parent / config)
    [group] = job["rayClusterSpec"]["workerGroupSpecs"]
    node_gpus = [group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]] * group[
        "replicas"
    ]
    assert plan_placement(settings.policy, settings.trainer.ranks, node_gpus, cores=64).gpus == sum(node_gpus)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (["tasks.jsonl"], ["runs/fresh-tasks.jsonl"])),
        ("--steps 2", (["tasks.jsonl"], ["runs/fresh-tasks.jsonl"])),
        ("--env.tasks mine.csv", (["mine.csv"], [])),
        ("--env.tasks=mine.csv --eval.tasks test.csv", (["mine.csv"], ["test.csv"])),
    ],
)
def test_make_train_evaluates_on_quant_desk_only_if_it_trains_on_it(arguments, expected):
    command = ["make", "--dry-run", "--assume-old", ".venv/.installed", "train", f"ARGS={arguments}"]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    _, bound_arguments, _ = app.parse_args(shlex.split(output.splitlines()[-1])[1:], exit_on_error=False)
    config, flags = map(bound_arguments.arguments.get, ("config", "flags"))
    settings = load_settings(TrainSettings, config and ROOT / config, flags)
    assert (list(map(str, settings.env.tasks)), list(map(str, settings.eval.tasks))) == expected
