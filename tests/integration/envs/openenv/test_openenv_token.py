"""The OpenEnv client's handling of ROLLOUT_TOKEN."""

import pickle

import pytest
from mock_openenv_server import FINAL_ACTION, run_mock_server
from scripted_episodes import create_runner, run_episodes, run_task

from envs.errors import InputError


@pytest.fixture(autouse=True)
def set_token(monkeypatch):
    monkeypatch.setenv("ROLLOUT_TOKEN", "secret")
    monkeypatch.delenv("ROLLOUT_TOKEN_URLS", raising=False)


def test_token_is_sent_only_to_listed_servers(monkeypatch):
    with run_mock_server() as listed, run_mock_server() as unlisted:
        monkeypatch.setenv("ROLLOUT_TOKEN_URLS", listed.url)
        run_episodes(FINAL_ACTION, group_size=4, name="openenv", url=[listed.url, unlisted.url])
    assert (listed.auth_headers, unlisted.auth_headers) == ({"Bearer secret"}, {None})


def test_pickled_pool_sends_token_without_environment_variables(monkeypatch):
    with run_mock_server() as server:
        monkeypatch.setenv("ROLLOUT_TOKEN_URLS", server.url)
        runner, tasks = create_runner(**server.settings)
        monkeypatch.delenv("ROLLOUT_TOKEN")
        unpickled_runner = pickle.loads(pickle.dumps(runner))
        run_task(unpickled_runner, tasks[0], FINAL_ACTION)
    assert server.auth_headers == {"Bearer secret"}


def test_token_is_not_forwarded_on_redirect(monkeypatch):
    with run_mock_server() as listed, run_mock_server() as target:
        monkeypatch.setenv("ROLLOUT_TOKEN_URLS", listed.url)
        listed.redirect_url = f"ws{target.url[4:]}/ws"
        with pytest.raises(InputError, match="307"):
            create_runner(**listed.settings)
    assert target.auth_headers == set()


def test_env_command_does_not_inherit_token():
    with pytest.raises(InputError, match="token=unset"):
        create_runner(name="openenv", command="echo token=${ROLLOUT_TOKEN-unset} {port}")
