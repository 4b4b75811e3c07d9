"""Seeded random agents and policies, whose episodes branch and have client-written assistant messages."""

import asyncio
import copy
import json
import random
import time

import numpy as np
import orjson
from proxy_episodes import (
    CHAT_TOOL,
    USER,
    connect_to_proxy,
    format_call,
    make_runner,
    request_reply,
)
from token_episodes import END, SPEC

from envs.messages import Message, ToolCall
from rollout.types import Completion, EndpointResponse, StopReason, Turn

OTHER_TOOL = {"type": "function", "function": {"name": "subtract"}}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_tool_results(reply, content="3"):
    return [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in reply.get("tool_calls", ())]


class RandomPolicy:
    """A policy with few distinct replies, which finish out of order. A sample's log-probabilities are its number."""

    def __init__(self, renderer):
        self.renderer, self.events, self.samples = renderer, [], []

    async def generate(self, request):
        rng = random.Random(request.seed if self.renderer else request.messages)
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        reasoning, content, has_call = rng.choice(["", "r1", "r2"]), rng.choice(["", "a", "b"]), rng.random() < 0.4
        number = len(self.samples) + 1
        if not self.renderer:
            message = Message(
                "assistant", content, reasoning or None, (ToolCall(f"id{number}", "add", "{}"),) * has_call
            )
            self.samples.append((orjson.loads(request.messages), message))
            echo = orjson.dumps({"role": "assistant", "content": content, "signature": number})
            return EndpointResponse(message, Turn(0, number, StopReason.DONE, 0, time.time()), echo)
        text = f"<think>{reasoning}</think>" * bool(reasoning) + content + format_call(b=1, a=2) * has_call + END
        tokens = np.array(self.renderer.encode(text)[: request.max_tokens], np.int32)
        self.samples.append((request.tokens.tolist(), tokens.tolist()))
        return Completion(tokens, np.full(len(tokens), number, np.float32), 0, 0)


async def run_random_agent(rng, may_branch, access):
    """Extend random conversations, with rewrites that must not branch. If `may_branch`, also edit and fork them."""
    conversations = [([USER], [CHAT_TOOL])]

    async def extend_conversation(messages, tools):
        messages = copy.deepcopy(messages)
        for message in messages:
            if rng.random() < 0.5:
                message.pop("reasoning_content", None)
                message["content"] = message["content"] or rng.choice([None, ""])
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True)
        match rng.randrange(8) if may_branch else None:
            case 0:
                rng.choice(messages)["content"] = "edited"
            case 1:
                messages = [make_user_message(rng.choice(["subagent", "summary"]))]
            case 2:
                tools = rng.choice([[], [OTHER_TOOL, CHAT_TOOL]])
            case 3:
                messages += {"role": "assistant", "content": "a"}, USER
        fields = {"tools": tools, "max_tokens": rng.choice([None, None, 3, 30])}
        reply = await request_reply(http, *messages, **fields)
        if rng.random() < 0.2:
            await request_reply(http, *messages, **fields, headers={"x-stainless-retry-count": "1"})
        conversations.append(([*messages, reply, *(make_tool_results(reply) or [USER])], tools))
        return reply["content"] or ""

    async with connect_to_proxy(access) as http:
        for _ in range(6):
            batch = rng.choices(conversations, k=rng.randint(1, 3)) if may_branch else conversations[-1:]
            answers = await asyncio.gather(*(extend_conversation(*conversation) for conversation in batch))
    return answers[0]


def run_random_group(seed, may_branch, renderer):
    policy, rng = RandomPolicy(renderer), random.Random(seed)
    runner = make_runner(lambda access: run_random_agent(rng, may_branch, access), policy, seed=seed)
    return asyncio.run(runner.run_group(SPEC._replace(size=2), policy.generate)), policy
