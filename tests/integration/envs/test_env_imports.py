import subprocess
import sys

from repository import ROOT


def test_importing_quant_desk_and_task_files_loads_no_heavy_library():
    heavy = {"pyarrow", "torch", "ray", "numpy", "transformers"}
    code = f"import sys, envs.quant_desk, envs.task_files; print({heavy} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == "set()"
