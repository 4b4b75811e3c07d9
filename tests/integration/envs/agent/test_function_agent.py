"""The agent as an async function."""

import json

import pytest
from agent_episodes import API_KEY, GOLD, create_factory, run_episode
from mock_endpoint import USAGE

from envs.errors import EpisodeError, InputError
from envs.messages import Message


@pytest.fixture
def write_agent(tmp_path):
    def write(source):
        (tmp_path / "agent.py").write_text(f"import asyncio, json, sys\n{source}")
        return f"{tmp_path}/agent.py:run"

    return write


def test_function_gets_arguments_by_name(write_agent):
    agent = write_agent("async def run(api_key, messages, prompt, base_url, anthropic_base_url, x=1): return locals()")
    history = (Message("user", "Hi"), Message("assistant", "Hello"))
    arguments = json.loads(run_episode({"history": history}, agent=agent, system_prompt="Be brief.").answer)
    assert arguments["prompt"] == "system: Be brief.\n\nuser: Hi\n\nassistant: Hello\n\nuser: Question?"
    assert arguments["messages"][-1] == {"role": "user", "content": "Question?"}
    assert (arguments["api_key"], arguments["base_url"]) == (API_KEY, arguments["anthropic_base_url"] + "/v1")
    assert GOLD not in json.dumps([arguments["prompt"], arguments["messages"]])


def test_client_reaches_proxy_despite_proxy_variables(write_agent, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "invalid://unused")
    agent = write_agent(
        "async def run(client):\n"
        "    return (await client.chat.completions.create(model='policy', messages=[])).choices[0].message.content"
    )
    assert run_episode(agent=agent).reward == 1


@pytest.mark.slow  # Importing `anthropic` takes seconds.
def test_anthropic_client_reaches_proxy(write_agent):
    agent = write_agent(
        "async def run(anthropic_client): return (await anthropic_client.get('/v1/models', cast_to=object))['usage']"
    )
    assert json.loads(run_episode(agent=agent).answer) == USAGE


def test_run_command_edits_checked_workspace(write_agent):
    fields = {"extra": {"files": {"a": "text"}, "check": "test -e b"}}
    agent = write_agent("async def run(api_key, run_command): return await run_command('cp a b; cat b; exit 2')")
    result = run_episode(fields, agent=agent)
    assert (result.answer, result.reward) == ("text\nThe command exited with status 2.", 1)
    with pytest.raises(InputError, match="needs the parameter run_command"):
        create_factory(fields, agent=write_agent("async def run(api_key): pass"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def run(api_key): pass", "must be an async function"),
        ("async def run(api_key, task): pass", "'task'. The valid parameters are prompt"),
        ("async def run(prompt): pass", "needs the parameter client"),
    ],
)
def test_invalid_function_is_rejected_at_start(write_agent, source, expected):
    with pytest.raises(InputError, match=expected):
        create_factory(agent=write_agent(source))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("raise RuntimeError(api_key)", r"RuntimeError: \[key\]"),
        ("sys.exit(0)", "SystemExit"),
        ("await asyncio.sleep(3600)", r"ran for more than env\.timeout"),
    ],
)
def test_crash_or_hang_raises_with_traceback(write_agent, statement, expected):
    agent = write_agent(f"async def run(api_key): {statement}")
    with pytest.raises(EpisodeError, match=expected) as error:
        run_episode(agent=agent, timeout=0.1 if "sleep" in statement else 3600)
    assert 'agent.py", line 2' in str(error.value)


def test_error_on_model_output_scores_zero(write_agent):
    result = run_episode(agent=write_agent(f"async def run(api_key): int('Answer: {GOLD}')"))
    assert (result.reward, result.valid) == (0, False)


SYNCHRONOUS_CALL = """
import openai, urllib.request
def call_model(base_url):
    try:
        return json.load(urllib.request.urlopen(base_url + "/models", timeout=5))["choices"][0]["message"]["content"]
    except Exception:
        return "No reply."
async def call_in_task(base_url):
    async def call(): return call_model(base_url)
    async with asyncio.TaskGroup() as tasks: tasks.create_task(call())
"""


@pytest.mark.parametrize(
    "expression",
    [
        "call_model(base_url)",
        "await call_in_task(base_url)",
        "openai.OpenAI(base_url=base_url, api_key=api_key, timeout=1).models.list()",
    ],
)
def test_synchronous_client_on_the_event_loop_is_rejected(write_agent, expression):
    with pytest.raises(InputError, match="synchronous client"):
        run_episode(agent=write_agent(f"{SYNCHRONOUS_CALL}async def run(base_url, api_key): return {expression}"))


def test_synchronous_client_in_a_thread_reaches_proxy(write_agent):
    source = "async def run(base_url, api_key): return await asyncio.to_thread(call_model, base_url)"
    assert run_episode(agent=write_agent(SYNCHRONOUS_CALL + source)).reward == 1
