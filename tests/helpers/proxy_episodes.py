"""Episodes that a test's async function drives through the proxy, with a scripted policy."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import aiohttp
import numpy as np
from token_episodes import END, SPEC, load_trl_renderer

from envs.base import StepResult
from rollout.proxy.runner import AgentEpisodeRunner
from rollout.types import Completion

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
CHAT_TOOL = {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": SCHEMA}}
RESPONSES_TOOL = {"type": "function", **CHAT_TOOL["function"]}
ANTHROPIC_TOOL = {"name": "add", "description": "Add.", "input_schema": SCHEMA}
USER = {"role": "user", "content": "Add 1 and 2."}
_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the default certificates is slow.


def format_call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


TOOL_COMPLETION = f"<think>\nUse the tool.\n</think>\n\nAdding.\n{format_call(b=2, a=1.0)}"
ANSWER_COMPLETION = "<think>\nDone.\n</think>\n\n3"


class FunctionEnvironment:
    """An environment whose agent is `agent(access)`. The answer 3 has reward 1."""

    tools = ()

    def __init__(self, agent, events, task):
        self.run_agent, self._events = agent, events

    async def reset(self):
        return []

    async def step(self, completion, truncated=False):
        self._events.append(("step", completion.content, truncated))
        reward = float(completion.content == "3" and not truncated)
        return StepResult(reward, reward, done=True)

    async def truncate_episode(self):
        self._events.append("truncate_episode")
        return StepResult(0.0, 0.0, done=True)

    async def close(self):
        self._events.append("close")


class RecordingPolicy:
    """A token policy that returns `completions` in order, and repeats the last. It waits while `gate` is clear."""

    def __init__(self, *completions, renderer=None):
        self.renderer, self._completions = renderer or load_trl_renderer("qwen3"), completions
        self.requests, self.samples, self.events = [], [], []
        self.gate, self.has_request = asyncio.Event(), asyncio.Event()
        self.gate.set()

    async def generate(self, request):
        text = self._completions[min(len(self.requests), len(self._completions) - 1)]
        self.requests.append(request)
        self.has_request.set()
        await self.gate.wait()
        if isinstance(text, Exception):
            raise text
        tokens = np.array(self.renderer.encode(text + END)[: request.max_tokens], np.int32)
        self.samples.append(tokens)
        return Completion(tokens, np.full(len(tokens), -len(self.samples), np.float32), 7, 7)

    def decode_prompt(self, index):
        return self.renderer.tokenizer.decode(self.requests[index].tokens)


def make_runner(agent, policy, **fields):
    make_env = partial(FunctionEnvironment, agent, policy.events)
    return replace(AgentEpisodeRunner(make_env, policy.renderer, 300, 4000, seed=0), **fields)


def run_agent(agent, policy, spec=SPEC, **fields):
    """Return the first episode of `agent`. `fields` replace those of the runner."""
    return asyncio.run(make_runner(agent, policy, **fields).run_group(spec, policy.generate)).episodes[0]


def run_client_agent(agent, policy, library, **fields):
    """Return the episode of `agent(client)`, with the async client of `library`: `openai` or `anthropic`."""

    async def run_with_client(access):
        is_openai = library.__name__ == "openai"
        client_class = library.AsyncOpenAI if is_openai else library.AsyncAnthropic
        http_client = library.DefaultAsyncHttpxClient(verify=_SSL_CONTEXT, trust_env=False)
        base_url = access.url + "/v1" * is_openai
        async with client_class(base_url=base_url, api_key=access.api_key, http_client=http_client) as client:
            return await agent(client) or ""

    return run_agent(run_with_client, policy, **fields)


@asynccontextmanager
async def connect_to_proxy(access, **options):
    async with aiohttp.ClientSession(
        access.url, headers={"Authorization": f"Bearer {access.api_key}"}, **options
    ) as http:
        yield http


def run_http_agent(agent, policy, **fields):
    """Return the episode of `agent(http)`, with an `aiohttp.ClientSession` that has the episode's key."""

    async def run_with_session(access):
        async with connect_to_proxy(access) as http:
            return await agent(http) or ""

    return run_agent(run_with_session, policy, **fields)


async def post_json(http, body, path="/v1/chat/completions", headers=None):
    async with http.post(path, json=body, headers=headers) as response:
        return response.status, await response.json()


async def request_reply(http, *messages, headers=None, **fields):
    status, body = await post_json(http, {"messages": messages, **fields}, headers=headers)
    assert status == 200, body
    return body["choices"][0]["message"]


def assert_exact_tokens(episode, policy):
    """Assert that each sample of `policy`, which finished in request order, is one turn under its own context."""
    assert len(episode.turns) == len(policy.samples)
    for turn, request, sample in zip(episode.turns, policy.requests, policy.samples, strict=True):
        branch = episode.get_branch(turn.branch)
        assert branch.tokens[: turn.start].tolist() == request.tokens.tolist()
        assert branch.tokens[turn.start : turn.end].tolist() == sample.tolist()
        assert branch.messages[turn.message_index].role == "assistant"
