"""The agent of `bench_proxy.py`: three calls over persistent connections. verifiers runs the same function."""

from functools import cache

import aiohttp

from envs.quant_desk import SYSTEM_PROMPT


@cache
def get_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def run_agent(prompt: str, base_url: str, api_key: str) -> str:
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": prompt}]
    headers = {"Authorization": f"Bearer {api_key}"}
    for _ in range(3):
        body = {"model": "m", "messages": messages}
        async with get_session().post(f"{base_url}/chat/completions", json=body, headers=headers) as response:
            completion = (await response.json())["choices"][0]["message"]
        messages += [completion, {"role": "user", "content": "Incorrect. Try a different answer."}]
    return completion["content"]
