"""The server with the openenv package, schemathesis and 1,000 clients, and as its Dockerfile installs it."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import suppress

import aiohttp
import pytest
import yaml
from doc_examples import extract_code_blocks
from processes import LOOPBACK_ONLY, OPENENV_BIN, UV, run_process
from quant_desk_server import TASKS, run_server
from repository import ROOT

from envs.messages import Message
from envs.quant_desk import QuantDesk
from rollout_cli.commands.serve_env import raise_open_file_limit

pytestmark = pytest.mark.slow
DEPLOY_DIRECTORY = ROOT / "deploy/quant-desk"
PYTHON = [OPENENV_BIN / "python", ROOT / "tests/helpers/without_gradio.py"]

CONTAINER_SCRIPT = """
import json, os, subprocess, sys
from websockets.sync.client import connect

start, health, gold = json.loads(sys.argv[1])
rejected = subprocess.run(start, capture_output=True, text=True, timeout=120)
assert rejected.returncode == 2 and "ROLLOUT_TOKEN" in rejected.stderr, rejected
server = subprocess.Popen(start, stdout=subprocess.PIPE, env=os.environ | {"ROLLOUT_TOKEN": "secret"})
try:
    assert server.stdout.readline().endswith(b"0.0.0.0:8000\\n")
    subprocess.run(health, check=True)
    with connect("ws://127.0.0.1:8000/ws", additional_headers={"Authorization": "Bearer secret"}) as socket:
        for kind, data in [("reset", {"seed": 0}), ("step", {"answer": gold})]:
            socket.send(json.dumps({"type": kind, "data": data}))
            response = socket.recv()
    print(response)
finally:
    server.kill()
"""


@pytest.fixture(scope="module")
def server():
    """Start a server with a soft open-file limit that is too low for 1,000 connections."""
    with run_server(wrapper_command=["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"]) as server:
        yield server


def test_openenv_validate_passes_for_server_url(server):
    report = json.loads(run_process(*PYTHON, OPENENV_BIN / "openenv", "validate", "--url", server.url, "--json").stdout)
    assert [criterion["passed"] for criterion in report["criteria"]] == [True] * 6
    assert report["standard_profile"] == "openenv-http/1.x"


def test_openenv_validate_passes_for_manifest_that_matches_server(server):
    report = json.loads(
        run_process(
            *PYTHON, OPENENV_BIN / "openenv", "validate", DEPLOY_DIRECTORY, "--level", "static", "--json"
        ).stdout
    )
    assert report["verdict"] == "pass"
    manifest = yaml.safe_load((DEPLOY_DIRECTORY / "openenv.yaml").read_text())
    metadata = server.send_request("/metadata")[1]
    assert (manifest["name"], manifest["version"]) == (metadata["name"], metadata["version"])
    assert manifest["validation"]["capabilities"]["declared_task_count"] == {"train": len(TASKS)}


def make_near_miss(gold):
    with suppress(ValueError):
        return str(float(gold) * 1.03)
    return gold.partition(",")[0] + ", other"


async def run_in_process(task, answers):
    env, steps = QuantDesk(task), []
    prompt = (await env.reset())[-1].content
    for answer in answers:
        step = await env.step(Message("assistant", json.dumps({"answer": answer})))
        if step.done:
            break
        steps.append([step.reward, False, step.messages[0].content])
    return [prompt, [*steps, [step.episode_reward, True, None]]]


def test_stock_client_gets_same_rewards_as_in_process_environment(server):
    episodes = [
        (task, answers)
        for task in TASKS
        for answers in (
            [task.gold],
            ["no", make_near_miss(task.gold), task.gold],
            [make_near_miss(task.gold), "", 'é "no"\n'],
        )
    ]
    script = json.dumps([(task.task_id, answers) for task, answers in episodes])
    process = run_process(
        *PYTHON, ROOT / "tests/helpers/openenv_stock_client.py", server.url, DEPLOY_DIRECTORY, input=script
    )
    report = json.loads(process.stdout)
    assert len(TASKS) == 36
    assert report["episodes"] == [asyncio.run(run_in_process(*episode)) for episode in episodes]
    assert {0, 0.5, 1} <= {steps[-1][0] for _, steps in report["episodes"]}
    assert report["checks"] == ["pass"] * 3


def test_server_runs_1000_concurrent_episodes(server):
    async def send_message(socket, message_type, **data):
        await socket.send_json({"type": message_type, "data": data})
        return (await socket.receive_json())["data"]

    async def run_concurrent_episodes():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
            sockets = await asyncio.gather(*(client.ws_connect(f"{server.url}/ws") for _ in range(1000)))
            await asyncio.gather(*(send_message(socket, "reset", seed=seed) for seed, socket in enumerate(sockets)))
            golds = [TASKS[seed % 36].gold for seed in range(1000)]
            pairs = zip(sockets, golds, strict=True)
            return await asyncio.gather(*(send_message(socket, "step", answer=gold) for socket, gold in pairs))

    raise_open_file_limit()
    assert [step["reward"] for step in asyncio.run(run_concurrent_episodes())] == [1] * 1000


def test_schemathesis_finds_no_server_error(server, tmp_path):
    # Without real names, every call of the task API would end at a 404.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.splits]\nvalues = ["train"]\n[parameters]\n"path.env_name" = "quant_desk"\n'
        '"body.split" = { dictionary = "splits", probability = 0.7 }\n'
    )
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance,content_type_conformance"
    flags = ["--checks", checks, "--seed", 1, "--max-examples", 15, "--phases", "coverage,fuzzing"]
    process = run_process(OPENENV_BIN / "schemathesis", "run", f"{server.url}/openapi.json", *flags, cwd=tmp_path)
    assert "Tested: 13" in process.stdout


def test_dockerfile_commands_install_server_without_torch_or_ray(tmp_path):
    lines = [
        line.split(" ", 1) for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().splitlines() if line[:1].isupper()
    ]
    context = {
        line[1:] for line in (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"
    }
    (build_directory := tmp_path / "src").mkdir()
    run_process(UV, "venv", "--seed", "--python", sys.executable, venv := tmp_path / "venv", cwd=tmp_path)
    environment = os.environ | {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
    environment["PIP_COMPILE"] = "0"  # Compiling bytecode takes much of the time of an install.
    for instruction, arguments in lines:
        if instruction == "RUN":
            run_process("sh", "-c", arguments, cwd=build_directory, env=environment)
        elif instruction == "COPY":
            *sources, target = arguments.split()
            assert set(sources) <= context
            for source in sources:
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, build_directory / target)
    assert not {"torch", "ray"} & {path.name for path in venv.glob("lib/*/site-packages/*")}
    image = dict(lines)
    assert image["FROM"] == f"python:{(ROOT / '.python-version').read_text().strip()}-slim"
    assert image["USER"].partition(":")[0] not in ("0", "root")
    commands = [json.loads(image["ENTRYPOINT"]), json.loads(image["HEALTHCHECK"].removeprefix("CMD ")), TASKS[0].gold]
    # The command listens on every address, so it gets a separate network namespace, as it would in a container.
    environment = {"PATH": environment["PATH"]}
    process = run_process(
        *LOOPBACK_ONLY, "python", "-c", CONTAINER_SCRIPT, json.dumps(commands), cwd=tmp_path, env=environment
    )
    assert json.loads(process.stdout)["data"] == {"observation": {}, "reward": 1, "done": True}


def test_documented_client_sends_token():
    [example] = extract_code_blocks("docs/openenv.md", "python")
    with run_server(token="secret") as server:
        script, environment = example.replace("http://127.0.0.1:8000", server.url), {"ROLLOUT_TOKEN": "secret"}
        output = run_process(OPENENV_BIN / "python", "-c", script, env=os.environ | environment).stdout
    assert output.startswith(TASKS[0].prompt)
    assert "'feedback'" in output or "True" in output.splitlines()[-1]
