"""Collection and training with servers that are built on the openenv package."""

import json
import shlex
import socket
import threading
from contextlib import ExitStack, closing

import psutil
import pytest
import tiny
from processes import OPENENV_BIN, read_records, start_process, wait_until
from repository import ROOT
from scripted_episodes import get_contents, make_tool_completion, run_episodes

from envs.errors import EpisodeError
from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = pytest.mark.slow
HELPERS = ROOT / "tests" / "helpers"
SERVER_COMMAND = [OPENENV_BIN / "python", HELPERS / "without_gradio.py", HELPERS / "openenv_stock_servers.py"]


def is_listening(port):
    with closing(socket.socket()) as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def format_tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def train_and_get_policy_versions(settings, output_directory):
    trainer = {"groups_per_step": 3, "learning_rate": 1e-3}
    train(TrainSettings(steps=2, sampling={"max_tokens": 1}, trainer=trainer, **settings), output_directory)
    assert not (output_directory / "failures.jsonl").exists()
    return [step["policy_version"] for step in read_records(output_directory / "metrics.jsonl")]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def stock_settings():
    """Yield the `env` settings of a running server of each kind."""
    port = find_free_port()
    with start_process(*SERVER_COMMAND, "both", port):
        wait_until(lambda: is_listening(port))
        yield {kind: {"name": "openenv", "url": f"http://127.0.0.1:{port}/{kind}"} for kind in ("parity", "adder")}


def test_malformed_action_is_invalid_turn_and_exception_fails_episode(stock_settings):
    env = stock_settings["parity"] | {"attempts": 9}
    malformed = ["{}", '{"answer": 1}', '{"answer": "1", "text": ""}', '{"type": []}', tiny.format_action("rude")]
    [episode] = run_episodes(tiny.format_action(1), *malformed, tiny.format_action(1), **env)
    assert [turn.reward for turn in episode.turns] == [1, *[None] * 5, 1, 1]
    for answer, cause in (("raise", "No space left"), ("bad observation", "text: Input should be")):
        with pytest.raises(EpisodeError, match=cause):
            run_episodes(tiny.format_action(1), tiny.format_action(answer), **env)


def test_malformed_call_is_feedback_and_tool_exception_fails_episode(stock_settings):
    calls = [("add", {"a": "x", "b": 1}), ("add", {}), ("negate", {}), ("negate", {"a": 1, "b": 1})]
    calls += [("fail", {"message": "Invalid move", "is_deliberate": True}), ("submit", {"total": 1})]
    [episode] = run_episodes(make_tool_completion(*calls), **stock_settings["adder"])
    assert [result[:6] for result in get_contents(episode, "tool")] == ["Error:"] * 5 + ["Receiv"]
    assert episode.reward == 1
    for message in ("Out of memory", "401 invalid API key", "Judge model not found"):
        with pytest.raises(EpisodeError, match=message):
            run_episodes(make_tool_completion(("fail", {"message": message})), **stock_settings["adder"])


@pytest.mark.usefixtures("cluster")
def test_two_workers_share_single_slot_server_across_its_restart(tiny_model, tmp_path):
    port = find_free_port()
    env = {"name": "openenv", "url": f"http://127.0.0.1:{port}", "seeds": 20, "reward": "sum"}
    policy = {"backend": "scripted", "model": tiny_model, "replies": [tiny.format_action(1)], "delay": 0.005}
    with ExitStack() as stack:
        servers = [stack.enter_context(start_process(*SERVER_COMMAND, "parity", port))]
        wait_until(lambda: is_listening(port))
        killed = threading.Event()

        def restart_server(done_count, total_count, metrics):
            if not killed.is_set():
                assert done_count < total_count
                killed.set()
                servers[0].kill()
                servers[0].wait()
                stack.enter_context(start_process(*SERVER_COMMAND, "parity", port))

        collect(
            RolloutSettings(env=env | {"workers": 2}, policy=policy, group_size=4), tmp_path / "dump", restart_server
        )
        rows = list(read_rows(tmp_path / "dump"))
        assert len({row["metadata"]["session_id"] for row in rows}) == len(rows) == 80
        for row in rows:
            step_reward = float("say 1" in row["prompt"])
            assert f"Game {row['metadata']['task_id'].removeprefix('seed-')}:" in row["prompt"]
            assert (row["metadata"]["step_rewards"], row["metadata"]["reward"]) == ([step_reward] * 3, 3 * step_reward)
        assert '"answer"' in rows[0]["messages"][0]["content"]
        assert train_and_get_policy_versions({"env": env, "policy": {"model": tiny_model}}, tmp_path / "run") == [1, 2]


@pytest.mark.usefixtures("cluster")
def test_training_starts_tool_server_from_command_and_stops_it(tmp_path):
    """Add complete tool calls to the tokenizer as single tokens, so that the random model samples them."""
    calls = [format_tool_call("submit", total=total) for total in range(1, 4)]
    calls += [format_tool_call("add", a=1, b=1), format_tool_call("add", a="x")]
    tokenizer, model = tiny.make_tokenizer(), tmp_path / "model"
    tokenizer.add_tokens([f"{text}{' ' * padding}" for text in calls for padding in range(64)])
    tiny.make_model(vocab_size=len(tokenizer)).save_pretrained(model)
    tokenizer.save_pretrained(model)
    marker = str(tmp_path)
    command = f"{shlex.join(map(str, SERVER_COMMAND))} adder {{port}} {marker}"
    env = {"name": "openenv", "command": command, "max_turns": 3}
    (tmp_path / "tasks.csv").write_text("seed\n0\n1\n2\n")
    settings = {"env": env | {"tasks": tmp_path / "tasks.csv"}, "policy": {"model": str(model)}, "group_size": 24}
    assert train_and_get_policy_versions(settings, tmp_path / "run") == [1, 2]
    rows = list(read_rows(tmp_path / "run"))
    assert {tool["function"]["name"] for tool in rows[0]["tools"]} == {"add", "submit", "fail", "negate"}
    results = {message["content"][:6] for row in rows for message in row["messages"] if message["role"] == "tool"}
    assert results == {"2", "Receiv", "Error:"}
    for row in rows:
        sampled_calls = [
            tool_call["function"] for message in row["messages"] for tool_call in message.get("tool_calls", ())
        ]
        correct_call = {"name": "submit", "arguments": {"total": int(row["prompt"].split()[1]) + 1}}
        assert row["metadata"]["reward"] == (correct_call in sampled_calls)
    wait_until(
        lambda: all(marker not in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
    )
