"""`rollout serve-env` and ROLLOUT_TOKEN."""

import socket

import pytest
from quant_desk_server import TASKS, run_server, send_message
from websockets.exceptions import InvalidStatus

from envs.errors import InputError
from envs.settings import EnvSettings
from rollout_cli.commands.serve_env import serve_env
from rollout_cli.main import app


@pytest.fixture(scope="module")
def server():
    with run_server(token="secret") as server:
        yield server


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_non_loopback_host_requires_token(host, monkeypatch):
    monkeypatch.delenv("ROLLOUT_TOKEN", raising=False)
    monkeypatch.setattr("envs.support.http_server.open_listener", None)
    with pytest.raises(InputError, match=r"ROLLOUT_TOKEN.*--no-auth"):
        serve_env(host=host)


@pytest.mark.parametrize(
    ("token_variable", "flags", "expected_token"),
    [("secret", [], "secret"), ("", ["--no-auth"], ""), ("secret", ["--no-auth"], "")],
)
def test_no_auth_flag_disables_token(token_variable, flags, expected_token, monkeypatch):
    tokens = []
    monkeypatch.setenv("ROLLOUT_TOKEN", token_variable)
    monkeypatch.setattr("envs.support.http_server.open_listener", lambda *_: socket.create_server(("127.0.0.1", 0)))
    monkeypatch.setattr(
        "envs.support.http_server.serve_app", lambda app, listener, max_bytes, token: tokens.append(token)
    )
    command, arguments, _ = app.parse_args(["serve-env", "--host", "0.0.0.0", *flags])
    command(**arguments.kwargs)
    assert tokens == [expected_token]


def test_every_route_except_health_requires_token(server):
    assert server.send_request("/health")[0] == 200
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert (
            server.send_request("/reset", {}, headers)[0] == server.send_request("/schema", headers=headers)[0] == 401
        )
        with pytest.raises(InvalidStatus, match="403"), server.open_websocket(additional_headers=headers):
            pass
    with server.open_websocket(additional_headers={"Authorization": "Bearer secret"}) as connection:
        send_message(connection, "reset", seed=0)
        assert send_message(connection, "step", answer=TASKS[0].gold)["reward"] == 1


def test_client_connects_only_with_listed_url_and_correct_token(server, monkeypatch):
    settings = EnvSettings(name="openenv", url=server.url)
    monkeypatch.setenv("ROLLOUT_TOKEN", "wrong")
    monkeypatch.delenv("ROLLOUT_TOKEN_URLS", raising=False)
    with pytest.raises(InputError, match="list the URL in ROLLOUT_TOKEN_URLS"):
        settings.load_tasks()
    monkeypatch.setenv("ROLLOUT_TOKEN_URLS", server.url)
    with pytest.raises(InputError, match="Check the token"):
        settings.load_tasks()
    monkeypatch.setenv("ROLLOUT_TOKEN", "secret")
    tasks = settings.load_tasks()
    assert len(tasks) == len(TASKS)
    assert '"answer"' in settings.spec.create_factory(tasks).get_default_system_prompt(tasks[0])
