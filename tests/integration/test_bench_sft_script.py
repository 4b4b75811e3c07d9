import json
import runpy
import sys

import pytest
import repository

SCRIPT = repository.ROOT / "scripts" / "bench_sft.py"


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_benchmark_times_both_trainers_on_both_workloads(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--model", tiny_model, "--batch-size", "4"])
    runpy.run_path(SCRIPT)["main"]()
    shared, unshared = json.loads(capsys.readouterr().out.splitlines()[-1]).values()
    assert shared["computed_tokens"] < shared["tokens"] / 2
    for result in shared, unshared:
        assert len(result["trl_seconds"]) == 3
        assert result["speedup"] == min(result["trl_seconds"].values()) / result["seconds"]
