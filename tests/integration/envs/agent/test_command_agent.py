"""The agent as a command. With the command `bash`, the prompt is a script that stands for model-written code."""

import asyncio
import json
import os
import shutil
import socket
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from agent_episodes import API_KEY, GOLD, SHELL_MODEL_CALL, create_factory, run_episode, run_episode_async, write_files
from processes import filter_running_processes, list_descendants, start_process, wait_until
from ray import cloudpickle
from repository import ROOT

from envs.errors import EpisodeError, InputError
from envs.settings import EnvSettings

PYTHON_AGENT = """
import json, os, sys, urllib.request
def call_model(text):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", text.encode(), headers)
    return json.load(urllib.request.urlopen(request))
"""
TASK_LINE = json.dumps({"prompt": "Question?", "gold": GOLD})


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Return the working directory, which other users cannot traverse, as with /root."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return tmp_path


@pytest.fixture
def temp_root(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        monkeypatch.setenv("TMPDIR", directory)
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield Path(directory)


def run_script(script, extra=None, **env_settings):
    fields = {"prompt": f"{SHELL_MODEL_CALL}\n{script}", "extra": extra or {}}
    return run_episode(fields, **{"command": "bash"} | env_settings)


def find_sleep_processes(pid):
    with suppress(psutil.NoSuchProcess):
        return [process for process in list_descendants(pid) if process.cmdline() == ["sleep", "3600"]]


def test_python_agent_sees_its_imports_and_no_other_project_file(project, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hidden")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-user")
    agent = f"""
import json, os, sys
from lib.model import call_model
os.chdir("{project}")
files = [f"{{root}}/{{name}}"[2:] for root, _, names in os.walk(".") for name in names]
reply = call_model(prompt := sys.stdin.read())
print(json.dumps([prompt, sorted(files), dict(os.environ), reply["request_bytes"], os.access(__file__, os.W_OK)]))
"""
    sources = {"my_agent.py": agent, "lib/model.py": "from .http import call_model", "lib/http.py": PYTHON_AGENT}
    hidden = [".env", "grader.py", "lib/golds.py", "lib/test.jsonl", "runs/a/tasks.jsonl", "tasks.jsonl"]
    write_files(project, sources | dict.fromkeys(hidden, TASK_LINE))
    long_prompt = "é $(x) " * 100_000
    result = run_episode({"prompt": long_prompt}, command="python my_agent.py", tasks="tasks.jsonl")
    prompt, files, variables, request_bytes, is_writable = json.loads(result.answer)
    assert (prompt, files, request_bytes, is_writable) == (long_prompt, sorted(sources), 800_000, False)
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] == API_KEY
    assert variables["OPENAI_BASE_URL"] == variables["ANTHROPIC_BASE_URL"] + "/v1"
    assert "MY_SECRET" not in variables


@pytest.mark.parametrize(
    "command", ["env/bin/python -m package.main", "MODE=1 timeout 60 ./run.sh", "PYTHONPATH=src env/bin/my-agent"]
)
def test_python_agent_runs_from_its_own_virtual_environment(project, command):
    venv.create(project / "env", symlinks=True)
    [site_packages] = project.glob("env/lib/*/site-packages")
    write_files(site_packages, {"installed.py": PYTHON_AGENT, "editable.pth": str(project / "editable")})
    main = "import installed, linked; print(installed.call_model('')['choices'][0]['message']['content'])"
    files = {
        **dict.fromkeys(["package/main.py", "src/main.py"], main),
        "editable/linked.py": "",
        "env/bin/my-agent": f"#!{project}/env/bin/python\nimport main",
        "run.sh": f'#!/bin/sh\nexec {project}/env/bin/python "$(dirname "$0")/src/main.py"',
    }
    write_files(project, files)
    assert run_episode(command=command).reward == 1


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_node_agent_sees_its_imports_and_node_modules(project):
    files = {
        "package.json": '{"type": "module"}',
        "src/agent.js": "import {url} from './url.js'; import fs from 'fs'; await fetch(url); "
        f"console.log(fs.readdirSync('{project}/src').join())",
        "src/url.js": "import path from 'dependency'; export const url = process.env.OPENAI_BASE_URL + path",
        "src/golds.js": "",
        "node_modules/dependency/index.js": "module.exports = '/models'",
    }
    write_files(project, files)
    assert run_episode(command="node src/agent.js").answer == "agent.js,url.js"


def test_allow_grants_paths_variables_and_network(project, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "granted")
    write_files(project, {"data/notes.txt": "notes"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": </dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo connected"
        script = f"cat {project}/data/notes.txt; echo $SEARCH_KEY; touch {project}/data/new; {connect}; true"
        assert run_script(script).answer == ""
        assert run_script(script, allow=["data", "SEARCH_KEY", "network"]).answer == "notesgranted\nconnected"
    assert not (project / "data/new").exists()


def test_workspace_moves_if_program_is_under_its_mount_point(project, monkeypatch):
    monkeypatch.setattr("envs.sandbox.sandbox.MOUNT_POINT", str(project))
    write_files(project, {"agent.sh": f"{SHELL_MODEL_CALL}; pwd; ls"})
    assert run_episode({"extra": {"files": {"a": ""}}}, command="bash agent.sh").answer == "/task\na"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "exactly one of env.command"),
        ({"command": "bash", "agent": "a.py:run"}, "exactly one of env.command"),
        ({"command": "python missing.py"}, "missing.py does not exist in"),
        ({"command": "no-such-program"}, "no-such-program: not found"),
        ({"command": "bash 'open"}, "unexpected EOF"),
        ({"command": "python needs_package.py"}, "has no module not_installed"),
        ({"command": "python broken.py"}, r'(?s)broken.py", line 1.*SyntaxError'),
        ({"command": "uv run needs_package.py"}, "starts with uv"),
        ({"command": "source .env; bash"}, "names .env"),
        ({"command": "cat data/tasks.jsonl", "tasks": "data/tasks.jsonl"}, "could read the tasks"),
        ({"command": "bash", "allow": ["data"], "tasks": "data/tasks.jsonl"}, "could read the tasks"),
        ({"command": "bash", "allow": ["."]}, "contains the working directory"),
        ({"command": "bash", "allow": ["UNSET_NAME"]}, "'UNSET_NAME' is not an existing path"),
    ],
)
def test_invalid_settings_are_rejected_at_start(project, settings, expected):
    files = {"needs_package.py": "import not_installed", "broken.py": "def", ".env": "", "data/tasks.jsonl": TASK_LINE}
    write_files(project, files)
    with pytest.raises(InputError, match=expected):
        create_factory(**settings)


def test_evaluation_tasks_in_allowed_directory_are_rejected(project):
    write_files(project, {"data/test.jsonl": TASK_LINE})
    with pytest.raises(InputError, match=r"could read the tasks in data/test\.jsonl"):
        EnvSettings(name="agent", command="bash", allow=["data"]).load_tasks(Path("data/test.jsonl"))


def test_worker_without_driver_files_uses_its_working_directory(project, monkeypatch):
    write_files(project, {"driver/agent.sh": f"{SHELL_MODEL_CALL}; echo {GOLD}"})
    monkeypatch.chdir(project / "driver")
    factory, task = create_factory(command="bash agent.sh")
    factory = cloudpickle.loads(cloudpickle.dumps(factory))
    (project / "driver").rename(project / "shipped")
    assert asyncio.run(run_episode_async(factory, task)).reward == 1
    monkeypatch.chdir(project)
    with pytest.raises(EpisodeError, match="Ship them as Ray's working directory"):
        asyncio.run(run_episode_async(factory, task))


def test_answer_is_graded_as_free_text_or_by_custom_grader(project):
    write_files(project, {"grader.py": "def grade(reply, task): return 0.5 * (reply == task.gold)"})
    assert run_script(rf"echo 'So \boxed{{{GOLD}}}.'; echo noise >&2").reward == 1
    assert run_script(f"""echo '{{"answer": "{GOLD}"}}'""").reward == 1
    assert run_script("echo Answer: 7").reward == 0
    assert run_script(f"echo {GOLD}", grader="grader.py:grade").reward == 0.5


def test_check_scores_workspace_with_guards():
    extra = {"files": {"test_a.py": "import a\nassert a.x == 1"}, "check": {"command": "python3 test_a.py"}}
    assert run_script("echo x = 1 > a.py", extra).reward == 1
    assert run_script(f"echo 'exit()' > a.py; echo {GOLD}", extra).reward == 0
    assert run_script("echo > test_a.py", extra).reward == 0


def test_coding_tasks_load_as_in_coding_environment():
    agent_tasks, coding_tasks = (
        EnvSettings(name=name).load_tasks(ROOT / "examples/coding.jsonl") for name in ("agent", "coding")
    )
    assert agent_tasks == coding_tasks


def test_crash_raises_with_redacted_tail_of_standard_error(monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "of-the-user")
    script = f"echo {GOLD}; seq 100000 >&2; echo $OPENAI_API_KEY $SEARCH_KEY >> /dev/stderr; exit 3"
    with pytest.raises(EpisodeError, match=r"(?s)exited with status 3.*100000\n\[key\] \[key\]$") as error:
        run_script(script, allow=["SEARCH_KEY"])
    assert len(str(error.value)) < 5000


def test_crash_on_model_output_is_scored_only_after_a_model_call():
    crash = f"echo {GOLD}; touch done; echo 'ValueError: {GOLD}' >&2; "
    result = run_script(crash + "exit 1")
    assert (result.reward, result.valid) == (0, False)
    assert run_script(crash + "exit 1", {"check": "test -e done"}).reward == 1
    with pytest.raises(EpisodeError, match="ValueError"):  # The cause precedes the stored tail of the log.
        run_script("echo ConnectionError >&2; seq 2000 >&2; " + crash + "exit 1")
    with pytest.raises(EpisodeError, match="status 137"):
        run_script(crash + "kill -9 $$")
    with pytest.raises(EpisodeError, match="ValueError"):
        run_episode({"prompt": crash + "exit 1"}, command="bash")
    with pytest.raises(EpisodeError, match="exited without a model call"):
        run_episode(command=f"echo {GOLD}")


def test_hang_raises_but_slow_model_call_does_not(monkeypatch):
    monkeypatch.setattr("envs.agent.spec._MEASUREMENT_BACKOFF", 1)
    with pytest.raises(EpisodeError, match=r"(?s)made no model call for 0\.1 s.*waiting"):
        run_script("echo waiting >&2; sleep 3600", limits={"seconds": 0.01})
    with pytest.raises(EpisodeError, match=r"ran for more than 0\.2 s"):
        run_script("sleep 3600", timeout=0.2)
    assert run_script(f"echo {GOLD}", limits={"seconds": 0.15}, delay=2).reward == 1


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_cancellation_leaves_no_process_workspace_or_descriptor(temp_root, kind):
    factory, task = create_factory({"prompt": "sleep 3600 & wait"}, command="bash", sandbox=kind)

    async def cancel_episode():
        episode = asyncio.create_task(run_episode_async(factory, task))
        processes = await asyncio.to_thread(wait_until, lambda: find_sleep_processes(os.getpid()))
        episode.cancel()
        await asyncio.wait([episode])
        return processes

    descriptor_count = psutil.Process().num_fds()
    processes = asyncio.run(cancel_episode())
    wait_until(lambda: not filter_running_processes(processes))
    assert not list(temp_root.iterdir())
    assert psutil.Process().num_fds() <= descriptor_count


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_killed_worker_leaves_no_process_or_workspace(project, temp_root, kind):
    write_files(project, {"agent.sh": "mkdir -p a/b; chmod 0 a; sleep 3600 & wait"})
    script = f"from agent_episodes import run_episode; run_episode(command='bash agent.sh', sandbox='{kind}')"
    with start_process(
        sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": f"{ROOT}/tests/helpers"}
    ) as worker:
        wait_until(lambda: find_sleep_processes(worker.pid))
        processes = list_descendants(worker.pid)
        assert list(temp_root.glob("rollout-*"))
    wait_until(lambda: not filter_running_processes(processes) and not list(temp_root.glob("rollout-*")))
