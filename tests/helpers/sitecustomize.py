"""The launcher of `fork_server.py`. Python imports this module at startup if its directory is in `PYTHONPATH`.

A process that would import torch, Ray or vLLM instead requests a fork that runs the same program. It then forwards
signals to the fork, and exits with its status.
"""

import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

SERVER_PATTERNS = {
    "default": r"\S*(/(setup|default)_worker\.py|/rollout (bench|collect|eval|serve|train))( |$)"
    r"|(\S*/)?(bench|collect|smoke|train)\.py( |$)"
    r"|-m vllm\.",
    "spawn": r"(-\S+ )*-c from multiprocessing\.spawn ",
}
"""For each server, a regular expression for the interpreter's arguments."""


def find_server_address():
    """Return the address of the server for this process, or None if it must start normally."""
    directory, arguments = Path(os.environ["FORK_SERVER_DIRECTORY"]), " ".join(sys.orig_argv[1:])
    for name, pattern in SERVER_PATTERNS.items():
        if re.match(pattern, arguments) and (directory / name).exists():
            site_packages, network_namespace = json.loads((directory / "requirements.json").read_text())
            if site_packages in sys.path and network_namespace == Path("/proc/self/ns/net").stat().st_ino:
                return str(directory / name)
    return None


def run_in_fork(address):
    descriptors = [int(path.name) for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
    request = {
        "pid": os.getpid(),
        "descriptors": descriptors,
        "environment": dict(os.environ),
        "directory": str(Path.cwd()),
        "blocked_signals": list(signal.pthread_sigmask(signal.SIG_SETMASK, [])),
        "sys": {name: getattr(sys, name) for name in ("argv", "executable", "orig_argv", "path", "prefix")},
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"\0"], [*descriptors, os.open("/proc/self/ns/mnt", os.O_RDONLY)])
    connection.sendall(json.dumps(request).encode() + b"\n")
    for descriptor in set(descriptors) - {0, 1, 2}:
        os.close(descriptor)
    responses = connection.makefile("rb")
    pid = int(responses.readline())

    def forward_signal(signal_number, _):
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, forward_signal)
    if (status := int(responses.readline() or 1)) < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if "FORK_SERVER_DIRECTORY" in os.environ and (server_address := find_server_address()):
    run_in_fork(server_address)
