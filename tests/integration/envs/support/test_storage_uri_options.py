"""A `StorePath` keeps its URI options when it is pickled for the learner's ranks."""

import pickle
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from envs.support.storage import resolve_location


class ObjectHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "1")
        self.end_headers()


@pytest.fixture
def self_signed_port(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out crt"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), ObjectHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_store_path_keeps_uri_options_after_pickling(self_signed_port, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = f"region=us-east-1&endpoint_override=127.0.0.1:{self_signed_port}&tls_verify_certificates=false"
    path = resolve_location(f"s3://bucket/run?{options}") / "run.json"
    restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(path))))
    assert (str(restored), restored.exists()) == ("s3://bucket/run/run.json", True)
