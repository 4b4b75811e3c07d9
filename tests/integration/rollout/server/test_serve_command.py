import os
import runpy
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import tiny
import torch
from api_calls import expect_rejection, send_request
from doc_examples import extract_code_blocks
from processes import (
    OPENENV_BIN,
    ROLLOUT,
    filter_running_processes,
    list_descendants,
    run_process,
    start_process,
    wait_until,
)
from repository import ROOT

from envs.errors import InputError
from rollout.client import Client
from rollout_cli.commands.serve import serve

TOKEN = "a-token-for-tests"


def test_serve_rejects_invalid_options_before_listening(monkeypatch, tmp_path):
    monkeypatch.delenv("ROLLOUT_TOKEN", raising=False)
    monkeypatch.setattr("envs.support.http_server.open_listener", None)
    for host in ("0.0.0.0", ""):
        with pytest.raises(InputError, match="ROLLOUT_TOKEN"):
            serve(host=host)
    with pytest.raises(InputError, match="must be an existing directory"):
        serve(allow=(tmp_path / "absent",))


@pytest.fixture(scope="module")
def allowed_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed_directory")


@pytest.fixture(scope="module")
def url(tiny_model, tiny_tasks, allowed_directory):
    policy = ["--policy.model", tiny_model, "--policy.backend", "embedded", "--policy.dtype", "float32"]
    other_flags = ["--env.tasks", tiny_tasks, "--sampling.max-tokens", 1, "--allow", allowed_directory]
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"ROLLOUT_TOKEN": TOKEN}}
    with start_process(ROLLOUT, "serve", "--port", 0, *policy, *other_flags, **options) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("http://127.0.0.1:"), process.stderr.read()
        yield address
        children = list_descendants(process.pid)
        with closing(HTTPConnection(address.removeprefix("http://"))) as upload_connection:
            upload_connection.request(
                "PUT", "/weights", headers={"Content-Length": "9", "Authorization": f"Bearer {TOKEN}"}
            )
            send_request(address, "GET", "/health")
            process.send_signal(signal.SIGINT)
            assert upload_connection.getresponse().status == 503
        errors = process.communicate(timeout=60)[1]
        assert (process.returncode, "Traceback" in errors) == (130, False), errors
        wait_until(lambda: not filter_running_processes(children), 30)


@pytest.mark.slow
def test_all_routes_except_health_require_the_token(url, monkeypatch):
    monkeypatch.setenv("ROLLOUT_TOKEN", "wrong")
    with expect_rejection(401, "token"):
        Client(url).tasks()
    assert [send_request(url, "GET", path).status for path in ("/health", "/metrics", "/events")] == [200, 401, 401]


@pytest.mark.slow
def test_trl_example_trains_on_served_episodes(url, allowed_directory, monkeypatch):
    monkeypatch.setenv("ROLLOUT_TOKEN", TOKEN)
    client, episodes, versions = Client(url), [], []
    stream, initial_version = client.stream, client.policy()["version"]

    def record_stream():
        events = list(stream())
        episodes.extend(new_episodes := [episode for event in events for episode in event["episodes"]])
        versions.append(
            {turn["first_version"] - initial_version for episode in new_episodes for turn in episode["turns"]}
        )
        return events

    monkeypatch.setattr(client, "stream", record_stream)
    example = runpy.run_path(f"{ROOT}/examples/trl_grpo.py")
    trainer = example["train_policy"](client, str(allowed_directory), steps=3, learning_rate=1e-2)
    assert versions == [{1}, {2}, {3}]
    assert max(len(episode["turns"]) for episode in episodes) == 3
    logged_metrics, step = trainer.state.log_history[0], episodes[:16]
    assert logged_metrics["reward"] == pytest.approx(np.mean([episode["reward"] for episode in step]))
    assert logged_metrics["completions/mean_length"] == np.mean([sum(episode["mask"]) for episode in step])

    client.submit(["t0"], 4)
    [event] = client.stream()
    assert versions[-1] == {4}

    @torch.no_grad()
    def compute_max_logprob_error(model):
        actual, expected = [], []
        for episode in event["episodes"]:
            positions = np.flatnonzero(episode["mask"])
            actual += [episode["logprobs"][position] for position in positions]
            expected += tiny.compute_reference_logprobs(model, episode["tokens"], positions, 0.7).tolist()
        return np.abs(np.subtract(actual, expected)).max()

    assert compute_max_logprob_error(trainer.model.eval()) < 1e-3
    assert compute_max_logprob_error(tiny.make_model()) > 0.1


@pytest.mark.slow
def test_documented_client_example_runs(url, allowed_directory, monkeypatch, capsys):
    monkeypatch.setenv("ROLLOUT_TOKEN", TOKEN)
    monkeypatch.chdir(allowed_directory)
    initial_version, (example, _) = Client(url).policy()["version"], extract_code_blocks("docs/serve.md", "python")
    exec(example.replace("http://127.0.0.1:8100", url), {"model": tiny.make_model()})
    assert len(capsys.readouterr().out.splitlines()) >= 8
    assert Client(url).policy()["version"] == initial_version + 1


@pytest.mark.slow
def test_documented_remote_agent_example_runs(url, monkeypatch, capsys):
    monkeypatch.setenv("ROLLOUT_TOKEN", TOKEN)
    _, example = extract_code_blocks("docs/serve.md", "python")
    exec(example, {"client": Client(url)})
    assert capsys.readouterr().out.splitlines() == ["0.0 1"] * 4


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(url, tmp_path):
    # This test is last, since it leaves open groups, for which `stream` would wait.
    # A generated `wait` of up to a minute would only make this slow.
    (tmp_path / "schemathesis.toml").write_text("[parameters]\nwait = 0\n")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = ["--checks", checks, "--seed", 0, "--max-examples", 30, "--phases", "coverage,fuzzing"]
    header = f"Authorization: Bearer {TOKEN}"
    run_process(OPENENV_BIN / "schemathesis", "run", f"{url}/openapi.json", "-H", header, *options, cwd=tmp_path)
