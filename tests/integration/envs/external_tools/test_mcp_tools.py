import asyncio
import os
import pickle
import sys
from pathlib import Path

import mcp_sdk_server
import psutil
import pytest
from coding_agents import HELPERS_DIRECTORY
from processes import filter_running_processes, start_process, wait_until
from repository import ROOT
from scripted_episodes import create_runner, get_contents, make_tool_completion, run_episodes, run_task

from envs.errors import InputError, RolloutError
from envs.external_tools import mcp_tools
from envs.messages import ToolCall
from envs.settings import EnvSettings
from envs.support.redaction import Redactor, redact_settings
from envs.tools import EpisodeTools

GUESS = f"{ROOT}/examples/guess.py:Guess"
SDK_SERVER = f"{sys.executable} {HELPERS_DIRECTORY}/mcp_sdk_server.py"
MINIMAL_SERVER = f"{sys.executable} -IS {HELPERS_DIRECTORY}/mcp_minimal_server.py"


@pytest.fixture(scope="module")
def http_server():
    with mcp_sdk_server.serve_http() as server:
        yield server


@pytest.fixture
def http_entry(http_server, monkeypatch):
    monkeypatch.setenv("TEST_MCP_TOKEN", mcp_sdk_server.TOKEN)
    return f"{http_server[1]} 'Authorization: Bearer $TEST_MCP_TOKEN'"


def run_calls(entries, *calls, group_size=1, **settings):
    """Return episodes that make `calls` in one turn."""
    completion = make_tool_completion(*calls)
    return run_episodes(completion, name=GUESS, mcp=entries, max_turns=1, group_size=group_size, **settings)


def find_processes(pids):
    return [process for process in psutil.process_iter() if str(process.pid) in pids]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_sdk_server_schemas_and_results_reach_the_model(transport, http_entry):
    [episode] = run_calls(
        [http_entry if transport == "http" else SDK_SERVER],
        ("echo", {"text": "é" * 600_000}),
        ("get_media", {}),
        ("get_structure", {}),
        ("fail", {"text": "no such row"}),
    )
    functions = [tool["function"] for tool in episode.tools]
    assert [function["name"] for function in functions] == ["echo", "get_media", "get_structure", "fail"]
    assert functions[0]["parameters"] == mcp_sdk_server.SCHEMA
    long_result, *results = get_contents(episode, "tool")
    assert "the middle of 1,200,000 bytes" in long_result
    assert len(long_result.encode()) <= 16 * 1024
    media = "[image/png content omitted]\n[resource: file:///a.txt]\nembedded"
    assert results == [media, '{"total":3}', "Error: no such row"]
    assert episode.turns[0].valid


def test_http_error_fails_the_episode_and_a_restarting_server_is_awaited(http_server, http_entry, monkeypatch):
    monkeypatch.setattr(mcp_tools, "_RECONNECT_INTERVAL_SECONDS", 0)
    runner, tasks = create_runner(name=GUESS, mcp=[http_entry], max_turns=1)
    completion = make_tool_completion(("echo", {"text": mcp_sdk_server.TOKEN}))
    for status in (429, 503):
        http_server[0].forced_statuses = [None, status]
        with pytest.raises(RolloutError, match=f"the tool echo failed: .*HTTP status {status}"):
            run_task(runner, tasks[0], completion)
    http_server[0].forced_statuses = [503] * 4
    assert get_contents(run_task(runner, tasks[0], completion)[0], "tool") == ["[key]"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{url}", "HTTP status 401"),
        ("{url} 'Authorization: Bearer $TEST_UNSET_TOKEN'", "TEST_UNSET_TOKEN is not set"),
        ("{url} 'Authorization: token literal-secret'", "any secret in a variable"),
        ("{url} 'Authorization", "No closing quotation"),
        ("{url}?api_key=literal-secret", r"api_key=<redacted>.*401"),
        ("no-such-mcp-server", "stderr ends with:\n.*not found"),
        ("API_KEY=literal-secret; echo bad key $API_KEY >&2", r"stderr ends with:\nbad key \[key\]"),
        ("server --token <redacted>", "Replace it with the secret"),
    ],
)
def test_unusable_server_is_reported_at_startup_without_secrets(entry, message, http_server):
    with pytest.raises(InputError, match=rf"^env\.mcp: .*{message}") as error:
        create_runner(name=GUESS, mcp=[entry.format(url=http_server[1])])
    assert "literal-secret" not in str(error.value)


def test_secrets_in_entries_are_redacted_and_variable_references_are_not():
    entries = ["GITHUB_TOKEN=abc123 server --api-key abc123", "https://host/mcp 'X-Api-Key: abc123'"]
    references = ["GITHUB_TOKEN=$GITHUB_TOKEN server", "https://host/mcp 'Authorization: Bearer $TOKEN'"]
    settings = EnvSettings(mcp=entries + references)
    stored = redact_settings({"env": settings.model_dump()})["env"]["mcp"]
    assert "abc123" not in f"{stored} {settings} {Redactor().redact_arguments(['--env.mcp', *entries])}"
    assert stored[2:] == references


def test_stdio_server_receives_only_the_secrets_that_its_command_names(monkeypatch):
    variables = {"OTHER_API_KEY": "hidden-value", "NAMED_TOKEN": "named-value", "TEST_REGION": "north"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    calls = [("get_variable", {"name": name}) for name in variables]
    [episode] = run_calls([f"NAMED_TOKEN=$NAMED_TOKEN {MINIMAL_SERVER}"], *calls)
    assert get_contents(episode, "tool") == ["None", "[key]", "north"]


def test_episodes_share_no_state_and_their_processes_are_limited_and_stopped(monkeypatch):
    monkeypatch.setattr(mcp_tools, "_MAX_EPISODES_WITH_PROCESSES", 2)
    names = ["get_count", "increment", "get_count", "increment_2", "get_pid"]
    episodes = run_calls([MINIMAL_SERVER, f"{MINIMAL_SERVER} second"], *((name, {}) for name in names), group_size=5)
    results = [get_contents(episode, "tool") for episode in episodes]
    assert [result[:-1] for result in results] == [["0", "1", "1", "1"]] * 5
    assert len(pids := {result[-1] for result in results}) == 5
    assert not find_processes(pids)


def test_read_only_calls_share_a_bounded_pool():
    episodes = run_calls([MINIMAL_SERVER], ("get_pid", {}), group_size=200)
    assert len({get_contents(episode, "tool")[0] for episode in episodes}) <= 8


def test_read_only_tool_on_the_servers_own_data_is_not_pooled():
    episodes = run_calls([MINIMAL_SERVER], ("increment_privately", {}), group_size=10)
    assert [get_contents(episode, "tool") for episode in episodes] == [["1"]] * 10


def test_pool_replaces_a_process_that_died_while_idle():
    tools = EpisodeTools(sources=[pickle.loads(pickle.dumps(mcp_tools.load_mcp_tools([MINIMAL_SERVER], 30)))])

    async def kill_between_calls():
        pid = await tools.run_call(ToolCall("a", "get_pid", "{}"))
        os.killpg(os.getpgid(int(pid)), 9)
        return pid, await tools.run_call(ToolCall("b", "get_pid", "{}"))

    assert len(set(asyncio.run(kill_between_calls()))) == 2


@pytest.mark.parametrize(("code", "is_valid"), [(-32602, False), (-32603, True)])
def test_error_response_is_a_tool_result(code, is_valid):
    [episode] = run_calls([MINIMAL_SERVER], ("reject", {"code": code}))
    assert (get_contents(episode, "tool"), episode.turns[0].valid) == (["Error: rejected"], is_valid)


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "Error calling tool 'search': [Errno 111] Connection re_fused"},
        {"text": "Upstream error: 5_03 Service Un_available", "code": -32603},
        {"text": "Error executing tool fail", "log": "httpx.Connect_Error: All connection attempts fai_led"},
        {"text": "Error executing tool fail"},
    ],
)
def test_tool_error_that_reports_an_outage_fails_the_episode(arguments):
    with pytest.raises(RolloutError, match="the tool fail failed: "):
        run_calls([MINIMAL_SERVER], ("fail", arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "no row has the title 'Rate limit exceeded'"},
        {"text": "Error executing tool fail", "log": "KeyError: 3"},
    ],
)
def test_tool_error_that_the_arguments_cause_is_a_result(arguments):
    [episode] = run_calls([MINIMAL_SERVER], ("fail", arguments))
    assert get_contents(episode, "tool") == [f"Error: {arguments['text']}"]


def test_arguments_that_cannot_be_encoded_are_the_models_error():
    [episode] = run_calls([MINIMAL_SERVER], ("increment", {"text": "\ud800"}), ("increment", {}))
    assert [message.is_error for message in episode.messages if message.call] == [True, False]


def test_crash_fails_the_episode_with_stderr_and_the_next_episode_runs():
    runner, tasks = create_runner(name=GUESS, mcp=[MINIMAL_SERVER], max_turns=1)
    for calls in (["crash"], ["increment", "crash"]):
        with pytest.raises(RolloutError, match=r"the tool crash failed: .*\nthe server crashed"):
            run_task(runner, tasks[0], make_tool_completion(*((name, {}) for name in calls)))
    assert get_contents(run_task(runner, tasks[0], make_tool_completion(("increment", {})))[0], "tool") == ["1"]


def test_timeout_fails_the_episode_and_stops_the_server(tmp_path):
    pid_file = tmp_path / "pids"
    with pytest.raises(RolloutError, match="the tool hang failed: no response within 2 s"):
        run_calls([MINIMAL_SERVER], ("hang", {"pid_file": str(pid_file)}), limits={"seconds": 2})
    wait_until(lambda: not filter_running_processes(find_processes(pid_file.read_text().split())))


def test_busy_server_and_its_child_exit_after_sigkill_of_the_worker(tmp_path):
    (pid_file := tmp_path / "pids").touch()
    script = (
        "import asyncio, sys\n"
        "from envs.external_tools.mcp_connection import McpConnection\n"
        "async def call_tool():\n"
        "    await (await McpConnection(sys.argv[1], 600).open()).call_tool('hang', {'pid_file': sys.argv[2]})\n"
        "asyncio.run(call_tool())"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with start_process(sys.executable, "-c", script, MINIMAL_SERVER, pid_file, cwd=ROOT, env=environment) as worker:
        wait_until(lambda: len(pid_file.read_text().split()) == 2)
        descendants = psutil.Process(worker.pid).children(recursive=True)
    assert len(descendants) >= 3
    wait_until(lambda: not filter_running_processes(descendants))
    assert list(tmp_path.iterdir()) == [pid_file]


def test_coding_environment_offers_mcp_tools_after_its_own():
    settings = {"name": "coding", "tasks": Path(ROOT, "examples/coding.jsonl"), "tools": ["list_directory"]}
    completion = make_tool_completion(("increment", {}), ("absent", {}))
    [episode] = run_episodes(completion, "Done.", mcp=[MINIMAL_SERVER], attempts=1, **settings)
    count, error = get_contents(episode, "tool")
    assert count == "1"
    assert "the tools are: list_directory, get_count, " in error
    assert EnvSettings(**settings).spec.is_deterministic
    assert not EnvSettings(mcp=[MINIMAL_SERVER], **settings).spec.is_deterministic
