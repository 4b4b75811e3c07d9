"""Unmodified agents from PyPI and npm, in the sandbox, through the proxy, with a scripted policy."""

import asyncio
import os

import pytest
from agent_episodes import GOLD, create_factory
from proxy_episodes import RecordingPolicy, assert_exact_tokens, format_call
from repository import ROOT

from rollout.proxy.runner import AgentEpisodeRunner
from rollout.types import GroupSpec

pytestmark = pytest.mark.agents

AGENTS_DIRECTORY = ROOT / ".venv-agents"
CODING_TASK = {
    "prompt": "Fix add.py.",
    "extra": {
        "files": {"add.py": "print(20 - 22)\n"},
        "check": {"cases": [{"command": "python3 add.py", "stdout": "42"}]},
    },
}
AGENTS_SDK_AGENT = """
import sys
from agents import Agent, Runner, function_tool

@function_tool
def add(a: int, b: int) -> int:
    return a + b

print(Runner.run_sync(Agent(name="Adder", tools=[add]), sys.stdin.read(), max_turns=3).final_output)
"""
ANTHROPIC_AGENT = """
import sys
import anthropic

schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
client, tools = anthropic.Anthropic(), [{"name": "add", "description": "Add.", "input_schema": schema}]
messages = [{"role": "user", "content": sys.stdin.read()}]
while True:
    with client.messages.stream(model="policy", max_tokens=200, tools=tools, messages=messages) as stream:
        reply = stream.get_final_message()
    if reply.stop_reason != "tool_use":
        break
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": str(sum(c.input.values()))} for c in calls]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
print("".join(block.text for block in reply.content if block.type == "text"))
"""
PYTHON_COMMAND = "OPENAI_AGENTS_DISABLE_TRACING=1 python my_agent.py"
REASONING = "<think>\nI need a tool.\n</think>\n\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{AGENTS_DIRECTORY}/bin:{AGENTS_DIRECTORY}/node/node_modules/.bin:{os.environ['PATH']}")
    return tmp_path


def run_real_agent(command, task_fields, *completions):
    """Return the episode of `command`, after asserting that it is one branch with exactly the sampled tokens."""
    factory, task = create_factory(task_fields, command=command)
    policy = RecordingPolicy(*completions)
    runner = AgentEpisodeRunner(factory.make_env, policy.renderer, 300, 30_000, seed=0)
    [episode] = asyncio.run(runner.run_group(GroupSpec("g", task, 1), policy.generate)).episodes
    assert_exact_tokens(episode, policy)
    assert not episode.branches
    return episode


def get_tool_results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def test_pi_fixes_workspace():
    episode = run_real_agent(
        f"{ROOT}/examples/agent_pi.sh",
        CODING_TASK,
        REASONING + format_call("read", path="add.py"),
        format_call("bash", command="sed -i s/-/+/ add.py; python3 add.py"),
        "Done.",
    )
    assert (episode.reward, [result.strip() for result in get_tool_results(episode)]) == (1, ["print(20 - 22)", "42"])


def test_mini_swe_agent_fixes_workspace():
    episode = run_real_agent(
        f"{ROOT}/examples/agent_mini.sh",
        CODING_TASK,
        REASONING + format_call("bash", command="sed -i s/-/+/ add.py; python3 add.py"),
        format_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    )
    assert (episode.reward, len(episode.turns)) == (1, 2)
    assert "42" in get_tool_results(episode)[0]


@pytest.mark.parametrize("source", [AGENTS_SDK_AGENT, ANTHROPIC_AGENT], ids=["openai-agents", "anthropic"])
def test_tool_loop_answers(project, source):
    (project / "my_agent.py").write_text(source)
    episode = run_real_agent(PYTHON_COMMAND, {}, REASONING + format_call(b=42, a=4200), f"Answer: {GOLD}")
    assert (episode.reward, get_tool_results(episode)) == (1, [GOLD])


@pytest.mark.parametrize("tool_name", ["add", "unknown"], ids=["turn-limit", "unknown-tool"])
def test_agents_sdk_error_on_model_output_scores_zero(project, tool_name):
    (project / "my_agent.py").write_text(AGENTS_SDK_AGENT)
    episode = run_real_agent(PYTHON_COMMAND, {}, format_call(tool_name, b=42, a=4200))
    assert (episode.reward, episode.turns[-1].valid) == (0, False)
