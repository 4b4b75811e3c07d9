import sys

import pytest
from processes import run_process
from repository import ROOT

SCRIPT = ROOT / "scripts/smoke.py"


@pytest.mark.vllm
@pytest.mark.usefixtures("forked_workers")
def test_smoke_script_passes_with_tensor_parallelism(tiny_model):
    result = run_process(sys.executable, SCRIPT, "--model", tiny_model, "--layouts", "tensor-parallel")
    assert result.stdout.splitlines()[-1].startswith("tensor-parallel: passed")
    assert "Replacing a failed policy replica" in result.stderr
    assert "Restarting the learner" in result.stderr
