"""The script with which a private cluster starts a worker. Ray's own imports Ray only to set environment variables."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

_CONTEXT_FLAG, _LANGUAGE_FLAG = "--serialized-runtime-env-context=", "--language=PYTHON"


def launch_worker(arguments: list[str]) -> None:
    """Execute the worker of `arguments`. Use Ray's launcher if its runtime environment has more than variables."""
    flags = [argument for argument in arguments if argument.startswith(_CONTEXT_FLAG)]
    context = json.loads(flags[0].removeprefix(_CONTEXT_FLAG) or "{}") if flags else {}
    variables, executable = context.pop("env_vars", {}), context.pop("py_executable", sys.executable)
    needs_expansion = any("$" in value for value in variables.values())
    if any(context.values()) or needs_expansion or executable != sys.executable or _LANGUAGE_FLAG not in arguments:
        spec = find_spec("ray")
        assert spec and spec.origin
        arguments = [str(Path(spec.origin).parent / "_private/workers/setup_worker.py"), *arguments]
    else:
        os.environ.update(variables)
        arguments = [argument for argument in arguments if argument not in (_LANGUAGE_FLAG, *flags)]
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    launch_worker(sys.argv[1:])
