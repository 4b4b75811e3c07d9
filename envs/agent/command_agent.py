"""An agent that is a shell command, run in the sandbox."""

import asyncio
import os
import shlex
import socket
import tempfile
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from envs.agent.environment import format_prompt
from envs.agent.program import SOURCE_SUFFIXES, Invocation, Program, find_program
from envs.agent.relay import LISTEN_COMMAND, LISTEN_COMMAND_PATHS, Relay
from envs.agent.shell_words import iterate_commands
from envs.agent_crashes import MAX_LOG_BYTES, is_caused_by_model
from envs.base import ProxyAccess
from envs.errors import AgentCrashError, EpisodeError, InputError, RolloutError
from envs.messages import Message
from envs.sandbox.mounts import Mounts, list_system_mounts, resolve_mounts
from envs.sandbox.sandbox import MB, Grants, Sandbox
from envs.sandbox.workspace import Workspace
from envs.settings import EnvSettings
from envs.support.redaction import Redactor, is_secret_name, mask_secrets

_IDLE_TIMEOUT_FACTOR = 10
"""The time for which an agent may make no model call, in multiples of `env.limits.seconds`."""
_CLASSIFIED_LOG_BYTES = 8 * MAX_LOG_BYTES
"""The tail of the log that decides a crash's cause. It holds a chain of an HTTP client's tracebacks."""
_NETWORK_PATHS = (
    "resolv.conf",
    "hosts",
    "nsswitch.conf",
    "ssl/certs",
    "ssl/openssl.cnf",
    "pki/tls/certs",
    "pki/ca-trust",
)
_PROXY_VARIABLES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_INSTALLERS = ("uv", "uvx", "npx", "pipx", "poetry", "pnpx", "bunx")
# A real agent takes up to 300 MB. Its timeouts start when it gets a thread.
_AGENT_THREADS = ThreadPoolExecutor(max(4, psutil.virtual_memory().total // (512 * MB)), "agent")
_DISCOVERY_LOCK = threading.Lock()


class CommandAgent:
    needs_workspace = True

    def __init__(self, command: str, settings: EnvSettings) -> None:
        """Resolve `command` and `settings.allow` in this process's working directory and environment."""
        self._timeout, self._idle_timeout = settings.timeout, _IDLE_TIMEOUT_FACTOR * settings.limits.seconds
        self._has_network = "network" in settings.allow or settings.sandbox == "none"
        names = [name for name in settings.allow if name != "network"]
        self._variables = {name: os.environ[name] for name in names if name in os.environ}
        paths = tuple(name for name in names if name not in self._variables)
        _validate_allowed_names(paths, self._variables)
        search_paths = os.environ.get("PATH", ""), os.environ.get("PYTHONPATH", "")
        self._invocation = Invocation(command, Path.cwd(), paths, *search_paths)
        self._program = find_program(self._invocation)
        self._redacted_command = (redactor := Redactor()).redact_value(command, ["command"])
        self._secrets = redactor.secrets
        self._secrets += [value for name, value in self._variables.items() if is_secret_name(name) or len(value) >= 16]

    def check_hidden(self, task_sources: Sequence[Path]) -> None:
        """Raise `InputError` if the sandbox would expose any part of `task_sources`."""
        mounts = {**list_system_mounts(), **resolve_mounts(self._program.paths)}
        for source in filter(Path.exists, task_sources):
            for path in (path for path, target in mounts.items() if not target):
                if source.resolve().is_relative_to(path) or (
                    path.is_relative_to(source.resolve()) and path.suffix not in SOURCE_SUFFIXES
                ):
                    raise InputError(
                        f"The agent could read the tasks in {source}, because env.command or env.allow exposes {path}. "
                        "Move the tasks, or name only the files that the agent needs."
                    )

    def read_sources(self) -> dict[str, bytes]:
        """Return the command without its secrets, and the content of each source file that it runs or imports."""
        files = sorted(path for path in self._program.paths if path.suffix in SOURCE_SUFFIXES and path.is_file())
        sources = {os.path.relpath(path, self._invocation.directory): path.read_bytes() for path in files}
        return {"env.command": self._redacted_command.encode(), **sources}

    def verify_startup(self, sandbox: Sandbox, task_files: Collection[str]) -> None:
        """Raise `InputError` if the command cannot start in `sandbox`, in a workspace with `task_files`."""
        name, *arguments = next(iterate_commands(self._program.command), [""])
        if Path(name).name in _INSTALLERS and not self._has_network:
            raise InputError(
                f"env.command starts with {name}, which needs its cache or the network. "
                "Install the agent first and name its executable, as in '.venv/bin/python my_agent.py'."
            )
        script = next((word for word in arguments[:1] if word.endswith(SOURCE_SUFFIXES) and "$" not in word), None)
        if script and not Path(script).exists() and os.path.normpath(script) not in task_files:
            raise InputError(f"env.command: {script} does not exist in {self._invocation.directory}.")
        grants = self._resolve_on_this_node()[1]
        checks = [shlex.join(["bash", "-n", "-c", self._program.command])]
        if "$" not in name and os.path.normpath(name) not in task_files:
            checks.append(f"type -- {shlex.quote(name)} > /dev/null")
        checks.append('for path; do [ -r "$path" ] || { echo "$path is not readable by uid $UID"; exit 1; }; done')
        try:
            command = ["bash", "-c", " && ".join(checks), "bash", *map(str, grants.mounts)]
            if (result := sandbox.run_in_empty_workspace(command, grants=grants)).failure:
                raise RolloutError(result.output.decode(errors="replace").strip())
        except RolloutError as error:
            raise InputError(f"env.command cannot run: {mask_secrets(str(error), self._secrets)}") from None

    async def run(self, messages: Sequence[Message], access: ProxyAccess, workspace: Workspace) -> str:
        job = partial(self._run_command, format_prompt(messages), access, workspace, asyncio.get_running_loop())
        return await workspace.run_job(job, _AGENT_THREADS)

    def _run_command(
        self, prompt: str, access: ProxyAccess, workspace: Workspace, loop: asyncio.AbstractEventLoop
    ) -> str:
        program, grants = self._resolve_on_this_node()
        relay = Relay(access.socket_path)

        def check_progress() -> str | None:
            if relay.idle_seconds > self._idle_timeout:
                return (
                    f"it made no model call for {self._idle_timeout:g} s ({_IDLE_TIMEOUT_FACTOR} * env.limits.seconds)"
                )
            return None

        with ExitStack() as stack:
            log_file = stack.enter_context(tempfile.TemporaryFile("a+b"))
            os.fchown(log_file.fileno(), *workspace.sandbox.owner_ids)  # Only its owner can reopen it as /dev/stderr.
            relay_channel, channel = socket.socketpair()
            stack.enter_context(channel)
            stack.callback(asyncio.run_coroutine_threadsafe(relay.serve(relay_channel), loop).cancel)
            if self._has_network:
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    socket.send_fds(channel, [b"0"], [listener.fileno()])
                    port = listener.getsockname()[1]
                # Without a PID namespace, only this reaper ends the agent's processes if the worker is killed.
                setup = f"{{ read -u {channel.fileno()}; kill -9 0; }} > /dev/null 2>&1 & disown"
            else:
                port = urlsplit(access.url).port
                setup = f"{shlex.join(LISTEN_COMMAND)} {port} {channel.fileno()} || exit"
            log_fd, url = log_file.fileno(), f"http://127.0.0.1:{port}"
            script = f'exec 2>&{log_fd} {log_fd}>&-; {setup}; exec bash -c "$0" bash {channel.fileno()}>&-'
            values = f"{url}/v1", url, access.api_key, access.api_key
            variables = {**grants.variables, **dict(zip(_PROXY_VARIABLES, values, strict=True))}
            grants = grants._replace(variables=variables, descriptors=(log_fd, channel.fileno()))
            command = ["bash", "-c", script, program.command]
            result = workspace.run_program(command, self._timeout, prompt.encode(), None, grants, check_progress)
            # Masking precedes truncation, which could otherwise leave a part of a secret.
            log_file.seek(max(0, os.fstat(log_fd).st_size - _CLASSIFIED_LOG_BYTES))
            secrets = [access.api_key, *self._secrets]
            log = mask_secrets(log_file.read().decode(errors="replace"), secrets).strip()
        output = result.output.decode(errors="replace")
        if not result.failure and relay.has_response:
            return output.strip()
        stream, log = ("standard error", log) if log else ("output", mask_secrets(output, secrets).strip())
        # A status from 126 means that the shell could not run the command, or that a signal ended it.
        has_exited = relay.has_response and 0 < (result.exit_status or 0) < 126
        is_model_fault = has_exited and is_caused_by_model(log[-_CLASSIFIED_LOG_BYTES:])
        failure = result.failure or "exited without a model call"
        raise AgentCrashError(
            f"The agent {failure}." + (f" Its {stream} ends with:\n{log[-MAX_LOG_BYTES:]}" if log else ""),
            is_model_fault,
        )

    def _resolve_on_this_node(self) -> tuple[Program, Grants]:
        """Return the program and its grants. Where the driver's files are missing, Ray's working directory has them."""
        invocation = self._invocation
        if not (invocation.directory.exists() and all(path.exists() for path in self._program.named_paths)):
            invocation = invocation._replace(directory=Path.cwd())
        with _DISCOVERY_LOCK:
            program, mounts = find_program(invocation), _resolve_mounts(invocation, self._has_network)
        if len(program.named_paths) < len(self._program.named_paths):
            raise EpisodeError(
                f"The files of env.command are in neither {self._invocation.directory} nor {Path.cwd()} on node "
                f"{socket.gethostname()}. Ship them as Ray's working directory, or use a shared file system.",
                retryable=True,
            )
        return program, Grants(mounts, program.variables | self._variables, self._has_network)


@cache
def _resolve_mounts(invocation: Invocation, has_network: bool) -> Mounts:
    other_paths = [Path("/etc", name) for name in _NETWORK_PATHS] if has_network else LISTEN_COMMAND_PATHS
    return resolve_mounts([*find_program(invocation).paths, *other_paths])


def _validate_allowed_names(paths: Sequence[str], variable_names: Collection[str]) -> None:
    for name in set(variable_names).intersection(_PROXY_VARIABLES):
        raise InputError(f"env.allow: {name} is set for each episode. Export your own value under another name.")
    for name in paths:
        if not name or not (path := Path(name).expanduser()).exists():
            raise InputError(f"env.allow: {name!r} is not an existing path, a set environment variable, or 'network'.")
        if Path.cwd().is_relative_to(path.resolve()):
            raise InputError(
                f"env.allow: {name!r} contains the working directory, so the model could read your secrets and the "
                "gold answers in run directories. Name the files or subdirectories that the agent needs."
            )
