"""An OpenEnv server that this process starts from `env.command`, and that exits with this process."""

import os
import socket
import subprocess
import tempfile
from typing import IO

from envs.errors import InputError
from envs.support.auth import TOKEN_VARIABLE
from envs.support.subprocesses import read_log_tail, start_command_with_reaper


class ServerProcess:
    def __init__(self, command: str) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._url = ""
        self._log_file: IO[bytes]

    def ensure_running(self, has_answered: bool) -> str:
        """Start the server if it is not running, and return its URL. Restart one that exited only if `has_answered`."""
        if self._process and self._process.poll() is None:
            return self._url
        if self._process and not has_answered:
            status = self._process.returncode
            raise InputError(f"env.command exited with status {status} before it responded:\n{self.read_log_tail()}")
        self.close()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        self._url, self._log_file = f"http://127.0.0.1:{port}", tempfile.TemporaryFile()  # noqa: SIM115
        self._process = start_command_with_reaper(
            self._command.replace("{port}", port),
            grace_seconds=5,
            env={name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE},
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
        )
        return self._url

    def read_log_tail(self) -> str:
        return read_log_tail(self._log_file.fileno())

    def close(self) -> None:
        """Stop the server. It can be started again."""
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            self._log_file.close()
