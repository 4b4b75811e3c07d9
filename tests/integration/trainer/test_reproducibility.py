import random
import sys
import time

import pytest
from processes import (
    ROLLOUT,
    filter_running_processes,
    list_descendants,
    read_records,
    run_process,
    start_process,
    wait_until,
)
from run_assertions import format_flags, make_training_options


@pytest.mark.parametrize(
    ("steps", "kill_steps", "retry"),
    [
        pytest.param(12, (2, 5, 8), "always", marks=pytest.mark.slow),
        pytest.param(6, (2,), "never", marks=pytest.mark.slow),
        pytest.param(24, (2, 10, 16), "always", marks=pytest.mark.long),
    ],
)
@pytest.mark.usefixtures("forked_workers")
def test_killed_and_resumed_run_ends_with_bit_identical_weights(
    steps, kill_steps, retry, tiny_model, tiny_tasks, tmp_path
):
    options = make_training_options(
        tiny_model, tiny_tasks, steps, max_staleness=0, checkpoint_every=5, kl_coefficient=0.01, retry=retry
    )
    options["trainer"]["focus"] = True
    options["policy"]["dtype"], options["sampling"]["max_tokens"] = "bfloat16", 4
    options["env"]["reply"] = "text"  # Completions vary in length, and some are rewarded.
    command, rng = [ROLLOUT, "train", *format_flags(options), "--out"], random.Random(0)
    # With an interpreter option the driver is not forked, so its hash seed differs from that of the other drivers.
    run_process(sys.executable, "-P", *command, tmp_path / "reference")
    for step in kill_steps:
        with start_process(*command, tmp_path / "killed") as process:
            wait_until(lambda step=step: len(read_records(tmp_path / "killed/metrics.jsonl")) >= step)
            children = list_descendants(process.pid)
            time.sleep(rng.uniform(0, 0.3))
        assert process.returncode == -9
        wait_until(lambda children=children: not filter_running_processes(children))
    run_process(*command, tmp_path / "killed")
    assert read_records(tmp_path / "reference/metrics.jsonl")[-1]["policy_version"] == steps
    for pattern in ("model/*.safetensors", f"checkpoints/step-{steps:06d}/*", "tokens/*"):
        expected, actual = (
            [path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/{pattern}"))]
            for name in ("reference", "killed")
        )
        assert expected
        assert actual == expected
