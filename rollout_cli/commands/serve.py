from contextlib import ExitStack
from pathlib import Path

from envs.errors import InputError
from envs.support.auth import read_server_token
from rollout.prompt_limit import reject_oversized_prompts
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.parameters import ConfigFile, Host, Port, RolloutFlags
from rollout_cli.progress import ProgressDisplay


def serve(
    config: ConfigFile = None,
    /,
    *,
    host: Host = "127.0.0.1",
    port: Port = 8100,
    allow: tuple[Path, ...] = (),
    flags: RolloutFlags = RolloutSettings(),
) -> None:
    """Serve rollouts over HTTP, for an external trainer.

    Args:
        allow: A directory from which requests may load weights. May be repeated. By default, none.
    """
    from envs.support import http_server

    settings, token = load_settings(RolloutSettings, config, flags), read_server_token(host)
    for directory in allow:
        if not directory.is_dir():
            raise InputError(f"--allow must be an existing directory, got {directory}.")
    with http_server.open_listener(host, port) as listener, ExitStack() as stack:
        with ProgressDisplay("group"):
            from rollout.preflight import build_episode_runner
            from rollout.server.agent_api import AGENT_PATH_PREFIX
            from rollout.server.app import MAX_JSON_BYTES, MAX_UPLOAD_BYTES, make_app
            from rollout.service import RolloutService

            components = settings.env.components.values()
            tasks = [
                task for env in components if env.tasks or not env.spec.requires_task_file for task in env.load_tasks()
            ]
            reject_oversized_prompts(settings, tasks)
            service = stack.enter_context(RolloutService(settings, runner=build_episode_runner(settings, tasks)))
            app = make_app(service, tasks, [directory.resolve() for directory in allow])
        print(http_server.get_listener_url(listener), flush=True)
        http_server.serve_app(app, listener, MAX_JSON_BYTES, token, MAX_UPLOAD_BYTES, (AGENT_PATH_PREFIX,))
