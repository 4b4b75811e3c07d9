"""An agent that is an async function, run in the env worker."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import ssl
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from envs.agent.blocking_calls import reject_blocking_calls
from envs.agent.environment import format_prompt
from envs.agent_crashes import MAX_LOG_BYTES, is_caused_by_model
from envs.base import ProxyAccess
from envs.errors import AgentCrashError, RolloutError
from envs.messages import Message
from envs.sandbox.workspace import COMMAND_THREADS, Workspace
from envs.support.plugins import Plugin, PluginReference, call_plugin_function, convert_to_text
from envs.support.redaction import mask_secrets
from envs.tools import ToolError

_CLIENTS = {"client": ("openai", "AsyncOpenAI", "/v1"), "anthropic_client": ("anthropic", "AsyncAnthropic", "")}
"""The package, the class and the base path of each client parameter."""
_PARAMETERS = ("prompt", "messages", "base_url", "anthropic_base_url", "api_key", *_CLIENTS, "run_command")
# The proxy speaks plain HTTP. Loading the CA certificates is most of the cost of constructing a client.
_EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class FunctionAgent:
    def __init__(self, reference: PluginReference, timeout: float) -> None:
        self._plugin, self._timeout = Plugin("env.agent", reference), timeout
        if not inspect.iscoroutinefunction(self._plugin.value):
            raise self._plugin.create_error("it must be an async function. Run a synchronous agent with env.command.")
        signature = inspect.signature(self._plugin.value)
        self._parameter_names = [name for name in signature.parameters if name in _PARAMETERS]
        try:
            signature.bind(**dict.fromkeys(self._parameter_names))
        except TypeError as error:
            raise self._plugin.create_error(f"{error}. The valid parameters are {', '.join(_PARAMETERS)}.") from None
        if not {"api_key", *_CLIENTS}.intersection(self._parameter_names):
            raise self._plugin.create_error(
                "to reach the model, it needs the parameter client, or base_url and api_key."
            )
        for name, (package, _, _) in _CLIENTS.items():
            if name in self._parameter_names and not importlib.util.find_spec(package):
                raise self._plugin.create_error(f"its parameter {name} needs `pip install {package}`.")
        self.needs_workspace = "run_command" in self._parameter_names

    async def run(self, messages: Sequence[Message], access: ProxyAccess, workspace: Workspace) -> str:
        arguments: dict[str, Any] = {
            "prompt": format_prompt(messages),
            "messages": [{"role": message.role, "content": message.content} for message in messages],
            "base_url": f"{access.url}/v1",
            "anthropic_base_url": access.url,
            "api_key": access.api_key,
            "run_command": functools.partial(_run_command, workspace),
        }
        async with AsyncExitStack() as stack:
            for name in _CLIENTS.keys() & self._parameter_names:
                arguments[name] = await stack.enter_async_context(self._create_client(name, access))
            function = functools.partial(
                self._plugin.value, **{name: arguments[name] for name in self._parameter_names}
            )
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    with reject_blocking_calls(access.url):
                        answer = await call_plugin_function(function, executor=None)
            except RolloutError:
                raise
            except (Exception, SystemExit) as error:
                log = mask_secrets("".join(traceback.format_exception(error)), [access.api_key])
                failure = f"ran for more than env.timeout ({self._timeout:g} s)" if deadline.expired() else "failed"
                message = f"The agent {failure}. Its traceback ends with:\n{log[-MAX_LOG_BYTES:].strip()}"
                raise AgentCrashError(message, is_caused_by_model(log)) from None
        # JSON that the model wrote can decode to a lone surrogate, which a dump cannot store.
        return "" if answer is None else convert_to_text(answer).encode(errors="replace").decode()

    def _create_client(self, name: str, access: ProxyAccess) -> Any:
        """Return a client with its own connection pool: the cost of a shared one is quadratic in its connections."""
        package, class_name, path = _CLIENTS[name]
        module = importlib.import_module(package)
        http_client = module.DefaultAsyncHttpxClient(verify=_EMPTY_SSL_CONTEXT, trust_env=False)
        options = {"base_url": access.url + path, "api_key": access.api_key, "timeout": self._timeout}
        return getattr(module, class_name)(http_client=http_client, **options)


async def _run_command(workspace: Workspace, command: str) -> str:
    """Return the output of the bash `command` in the sandbox, followed by its failure, if any."""
    try:
        job = functools.partial(workspace.run_command, ["bash", "-c", "--", command])
        result = await workspace.run_job(job, COMMAND_THREADS)
    except ToolError as error:
        return f"The command is invalid: {error}."
    return result.output.decode(errors="replace") + (f"\nThe command {result.failure}." if result.failure else "")
