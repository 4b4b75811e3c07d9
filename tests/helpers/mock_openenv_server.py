"""An OpenEnv server on a thread, whose responses a test configures."""

import json
import threading
from contextlib import contextmanager
from http import HTTPStatus
from types import SimpleNamespace

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

ACTION_SCHEMA = {"title": "Move", "properties": {"title": {"type": "string", "title": "Title"}, "metadata": {}}}
OBSERVATION_SCHEMA = {"properties": {"text": {}, "title": {}, "metadata": {}}}
DISCONNECT = object()
"""A handler's return value that closes the connection with no response."""


def make_observation(reward=None, done=False, **fields):
    return {"type": "observation", "data": {"observation": fields | {"metadata": {}}, "reward": reward, "done": done}}


def make_error(code, message="no", **details):
    return {"type": "error", "data": {"code": code, "message": message, **details}}


def make_action(reward, *, done=False):
    """Return a completion for which `echo_action` responds with `reward` and `done`."""
    return json.dumps({"reward": reward, "done": done})


FINAL_ACTION = make_action(1, done=True)


def echo_action(action):
    """Return an observation with the `reward` and `done` of `action`, or an error if it has no reward."""
    return make_observation(text="Next.", **action) if "reward" in action else make_error("VALIDATION_ERROR")


def echo_seed(arguments):
    return make_observation(text=f"Problem {arguments['seed']}")


@contextmanager
def run_mock_server(handle_step=echo_action, handle_reset=echo_seed, capacity=99):
    """Yield the server's mutable state. Its `settings` are the `env` settings that connect to it."""
    server = SimpleNamespace(handle_step=handle_step, capacity=capacity, redirect_url=None)
    server.open_count, server.accepted_count, server.reset_arguments, server.auth_headers = 0, 0, [], set()
    lock = threading.Lock()

    def handle_connection(websocket):
        with lock:
            if server.open_count >= server.capacity:
                return websocket.send(json.dumps(make_error("CAPACITY_REACHED")))
            server.open_count, server.accepted_count = server.open_count + 1, server.accepted_count + 1
        try:
            for request in map(json.loads, websocket):
                if request["type"] == "reset":
                    server.reset_arguments.append(request.get("data"))
                handler = {"reset": handle_reset, "step": server.handle_step}.get(request["type"])
                response = handler(request.get("data")) if handler else make_error("EXECUTION_ERROR")
                if response is DISCONNECT:
                    break
                websocket.send(json.dumps(response))
        except ConnectionClosed:
            pass
        with lock:
            server.open_count -= 1
        return None

    def handle_http(connection, request):
        server.auth_headers.add(request.headers.get("Authorization"))
        if server.redirect_url:
            response = connection.respond(HTTPStatus.TEMPORARY_REDIRECT, "")
            response.headers["Location"] = server.redirect_url
            return response
        if request.path == "/ws":
            return None
        status = HTTPStatus.OK if request.path == "/schema" else HTTPStatus.NOT_FOUND
        response = connection.respond(status, json.dumps({"action": ACTION_SCHEMA, "observation": OBSERVATION_SCHEMA}))
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "application/json"
        return response

    with serve(handle_connection, "127.0.0.1", 0, process_request=handle_http, close_timeout=0.1) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        server.settings = {"name": "openenv", "url": server.url}
        yield server
