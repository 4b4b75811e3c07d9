"""A mock OpenAI-compatible endpoint on loopback, whose responses and errors the test provides."""

import asyncio
import inspect
import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web

USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def make_completion(content, finish="stop", usage=USAGE, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}


def make_tool_call_completion(*pairs, **fields):
    """Return a completion with one tool call for each `(name, arguments)` in `pairs`."""
    entries = [
        {"id": f"id{index}", "type": "function", "function": {"name": name, "arguments": _encode_arguments(arguments)}}
        for index, (name, arguments) in enumerate(pairs)
    ]
    return make_completion(None, tool_calls=entries, **{"finish": "tool_calls"} | fields)


def make_error_response(status, message="no", headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def _encode_arguments(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


@contextmanager
def serve_mock_endpoint(handle_request, port=0):
    """Serve `handle_request`, which maps a request body to a completion, a response, or None to disconnect."""
    state = SimpleNamespace(
        handle_request=handle_request, bodies=[], keys=set(), request_times=[], in_flight=0, max_in_flight=0
    )

    async def handle_completion(request):
        body = await request.json()
        state.bodies.append(body)
        state.request_times.append(time.monotonic())
        state.keys.add(request.headers.get("Authorization"))
        state.in_flight += 1
        state.max_in_flight = max(state.max_in_flight, state.in_flight)
        try:
            result = state.handle_request(body)
            result = await result if inspect.isawaitable(result) else result
        finally:
            state.in_flight -= 1
        if result is None:
            request.transport.close()
        return result if isinstance(result, web.Response) else web.json_response(result)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_completion)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    listener = socket.create_server(("127.0.0.1", port), backlog=512)
    state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield state
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
