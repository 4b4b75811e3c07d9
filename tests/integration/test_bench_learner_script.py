import json
import os
import runpy
import sys
from unittest.mock import Mock

import pytest
import repository

from rollout.runtime import TENSOR_ENVIRONMENT

SCRIPT = repository.ROOT / "scripts" / "bench_learner.py"


def test_benchmark_restarts_with_the_allocator_settings(monkeypatch):
    monkeypatch.delenv(next(iter(TENSOR_ENVIRONMENT)), raising=False)
    monkeypatch.setattr(os, "execve", execve := Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        runpy.run_path(SCRIPT, run_name="__main__")
    assert execve.call_args.args[2].keys() >= TENSOR_ENVIRONMENT.keys()


@pytest.mark.slow
def test_benchmark_counts_flops_once_per_distinct_token(monkeypatch, capsys):
    flags = "--size tiny --repeats 1 --groups 2 --group-size 2 --prompt-tokens 20 --reply-tokens 4 --row-tokens 300"
    monkeypatch.setattr(sys, "path", sys.path.copy())
    benchmark = runpy.run_path(SCRIPT)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags.split()])
    benchmark["main"]()
    results = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(results) == ["setup", "gradient", "learner", "engine", "packing"]
    assert results["gradient"]["float32"]["error"] < 1e-4
    backbone_weights, head_weights = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128), 64 * 512
    flops = 6 * 2 * (backbone_weights * (20 + 2 * 3) + head_weights * (1 + 2 * 3))
    assert results["learner"]["tflops"] * results["learner"]["seconds"] * 1e12 == pytest.approx(flops)
