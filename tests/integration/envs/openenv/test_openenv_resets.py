"""The startup check that different tasks are different problems."""

import threading

import pytest
from mock_openenv_server import FINAL_ACTION, make_observation, run_mock_server
from scripted_episodes import create_runner, run_episodes

from envs.errors import InputError


def make_sequential_reset(uses_first_seed=False):
    """Return a handler that iterates over a dataset per connection. Each connection has a dedicated thread."""
    session = threading.local()

    def handle_reset(data):
        session.index = getattr(session, "index", 1000 * data["seed"] * uses_first_seed) + 1
        return make_observation(question=f"Question {session.index}")

    return handle_reset


@pytest.mark.parametrize("group_size", [1, 2])
def test_reset_check_rejects_same_sequence_on_every_connection(group_size):
    with (
        run_mock_server(handle_reset=make_sequential_reset(), capacity=1) as server,
        pytest.raises(InputError, match=r"ignores reset arguments such as \{'seed': 0\}.*env.tasks"),
    ):
        create_runner(group_size, **server.settings)


def test_reset_check_accepts_sequence_that_depends_on_seed(caplog):
    with run_mock_server(handle_reset=make_sequential_reset(uses_first_seed=True)) as server:
        assert run_episodes(FINAL_ACTION, **server.settings)[0].reward == 1
    assert "ignores" not in caplog.text


@pytest.mark.parametrize("group_size", [1, 2])
def test_reset_check_only_warns_of_constant_first_observation(group_size, caplog):
    with run_mock_server(handle_reset=lambda _: make_observation(text="Guess the word.")) as server:
        assert run_episodes(FINAL_ACTION, group_size=group_size, **server.settings)[0].reward == 1
    assert "same first observation for the first 8 tasks" in caplog.text


def test_reset_check_does_not_warn_if_tasks_have_distinct_prompts(tmp_path, caplog):
    (path := tmp_path / "tasks.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    with run_mock_server(handle_reset=lambda _: make_observation(text="Ready.")) as server:
        create_runner(tasks=path, **server.settings)
    assert "ignores" not in caplog.text


def test_reset_check_sends_three_resets_if_server_uses_seed(caplog):
    with run_mock_server() as server:
        create_runner(**server.settings)
    assert ([data["seed"] for data in server.reset_arguments], "ignores" in caplog.text) == ([0, 0, 1], False)
