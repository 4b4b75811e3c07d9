import resource
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter
from cyclopts.types import PositiveInt

from envs.settings import EnvSettings
from envs.support.auth import read_server_token
from rollout_cli.parameters import Host, Port, TaskColumns, TaskFile

MAX_OPEN_FILES = 65_536


def serve_env(
    *,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    no_auth: Annotated[bool, Parameter(negative=())] = False,
    tasks: TaskFile = None,
    columns: TaskColumns = None,
    attempts: Annotated[PositiveInt, Parameter(name="--env.attempts")] = 3,
) -> None:
    """Serve Quant Desk as an OpenEnv environment.

    Every task must have a gold.

    Args:
        no_auth: Require no token, on any address. Anyone who can reach the server can run episodes.
        attempts: The maximum number of attempts per episode.
    """
    from envs.quant_desk.server.app import MAX_BYTES, create_app
    from envs.support.http_server import get_listener_url, open_listener, serve_app

    token = "" if no_auth else read_server_token(host, ", or pass --no-auth to disable authentication")
    with open_listener(host, port) as listener:
        app = create_app(EnvSettings(tasks=tasks or [], columns=columns or {}).load_tasks(), attempts)
        raise_open_file_limit()
        print(f"Serving Quant Desk at {get_listener_url(listener)}", flush=True)
        serve_app(app, listener, MAX_BYTES, token)


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, which is often 1,024 or 256. Each socket counts against it."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems reject even a value within the hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(MAX_OPEN_FILES, hard_limit)), hard_limit))
