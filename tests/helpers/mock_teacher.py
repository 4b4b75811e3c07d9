"""A mock of the vLLM routes that a teacher needs, on loopback, which scores with a real model."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import tiny
import torch


@contextmanager
def serve_mock_teacher(module, noise=0.0):
    """Yield the server's state. Each request pops one of its `faults`: a status and a body, or None to disconnect."""
    state = SimpleNamespace(module=module, tokenizer=tiny.make_tokenizer(), max_model_len=4096, faults=[], keys=set())
    state.prompts = []

    @torch.no_grad()
    def compute_response(path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "large", "max_model_len": state.max_model_len}]}
        if path == "/detokenize":
            return 200, {"prompt": state.tokenizer.decode(body["tokens"])}
        if path != "/v1/completions" or body["model"] != "large":
            return 404, {"detail": "Not Found"}
        state.prompts.append(tokens := body["prompt"])
        logprobs = tiny.compute_reference_logprobs(state.module, tokens, range(1, len(tokens))).tolist()
        pairs = zip(tokens[1:], logprobs, strict=True)
        entries = [{token: {"logprob": logprob - random.uniform(0, noise)}} for token, logprob in pairs]
        return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            state.keys.add(self.headers["Authorization"])
            if response := state.faults.pop(0) if state.faults else compute_response(self.path, body):
                self.send_response(response[0])
                self.end_headers()
                self.wfile.write(json.dumps(response[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with type("Server", (HTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
