"""Episodes of the agent environment against a mock proxy, without Ray or a model."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web
from mock_endpoint import make_completion

from envs.base import ProxyAccess
from envs.errors import AgentCrashError
from envs.messages import Message
from envs.settings import EnvSettings
from envs.tasks import Task

API_KEY = "episode-key-0123456789"
GOLD = "4242"
SHELL_MODEL_CALL = (
    'exec 9<>/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}; printf "GET /v1/models HTTP/1.0\\r\\n\\r\\n" >&9; '
    "cat <&9 >/dev/null"
)
"""A request to the proxy that needs no program but bash."""


@asynccontextmanager
async def serve_mock_proxy(delay=0.0):
    """Yield the access to a server that answers each request after `delay`, and requires the key for completions."""

    async def handle_request(request):
        await asyncio.sleep(delay)
        if request.method == "POST" and request.headers["Authorization"] != f"Bearer {API_KEY}":
            raise web.HTTPUnauthorized
        return web.json_response(make_completion(f"Answer: {GOLD}") | {"request_bytes": len(await request.read())})

    app = web.Application(client_max_size=2**24)
    app.router.add_route("*", "/{path:.*}", handle_request)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as listener:
        await web.SockSite(runner, listener).start()
        await web.UnixSite(runner, f"{directory}/socket").start()
        try:
            yield ProxyAccess(f"http://127.0.0.1:{listener.getsockname()[1]}", f"{directory}/socket", API_KEY)
        finally:
            await runner.cleanup()


def create_factory(task_fields={}, **env_settings):  # noqa: B006 (never mutated)
    """Return a factory and its one task."""
    spec = EnvSettings(name="agent", **env_settings).spec
    task = spec.prepare_task(Task(**{"task_id": "t", "prompt": "Question?", "gold": GOLD} | task_fields))
    return spec.create_factory([task]), task


async def run_episode_async(factory, task, delay=0.0):
    env = factory.make_env(task)
    async with serve_mock_proxy(delay) as access:
        try:
            await env.reset()
            answer = await env.run_agent(access)
            step = await env.step(Message("assistant", answer))
        except AgentCrashError as error:
            if not error.is_model_fault:
                raise
            answer, step = "", await env.truncate_episode()
        finally:
            await env.close()
    assert step.done
    return SimpleNamespace(answer=answer, reward=step.episode_reward, valid=step.valid)


def run_episode(task_fields={}, delay=0.0, **env_settings):  # noqa: B006 (never mutated)
    return asyncio.run(run_episode_async(*create_factory(task_fields, **env_settings), delay))


def write_files(directory, files):
    for name, text in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
