"""A real `rollout serve-env` process, and a small client for it."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

from processes import ROLLOUT, start_process
from websockets.sync.client import connect

from envs.quant_desk import generate_tasks

TASKS = list(generate_tasks(1, seed=0))


class ServerClient:
    def __init__(self, url):
        self.url, self.host = url, url.removeprefix("http://")

    def send_request(self, path, body=None, headers=None, method=None):
        """Return the status and JSON of the response. A `body` of bytes, or an iterator of bytes, is sent unencoded."""
        connection = HTTPConnection(self.host, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def open_websocket(self, **options):
        return connect(f"ws://{self.host}/ws", proxy=None, **options)


@contextmanager
def run_server(*flags, wrapper_command=(), token=""):
    """Yield a client of a new server. On exit, assert that SIGINT stops the server and that it logged no error."""
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"ROLLOUT_TOKEN": token}}
    with start_process(*wrapper_command, ROLLOUT, "serve-env", "--port", 0, *flags, **options) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield ServerClient(line.split()[-1])
        process.send_signal(signal.SIGINT)
        log = "".join(process.communicate(timeout=60))
        assert log.replace("WARNING:  Invalid HTTP request received.\n", "") == "Stopped.\n", log


def send_message(websocket, message_type, **data):
    websocket.send(json.dumps({"type": message_type, "data": data}))
    return json.loads(websocket.recv())["data"]
