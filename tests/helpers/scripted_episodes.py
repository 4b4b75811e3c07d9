"""Episodes with scripted completions, run from `env` settings without Ray or a model."""

import asyncio
import json
import time

from envs.messages import Message, ToolCall
from envs.settings import EnvSettings
from rollout.episode_runner import EpisodeRunner
from rollout.types import EndpointResponse, GroupSpec, StopReason, Turn


def make_tool_completion(*names_and_arguments):
    calls = (
        ToolCall(f"id{index}", name, json.dumps(arguments))
        for index, (name, arguments) in enumerate(names_and_arguments)
    )
    return Message("assistant", "", tool_calls=tuple(calls))


def script_completions(*completions, delay=0.0):
    """Return a generate function that responds with `completions` in order, and then repeats the last one."""

    async def generate(request):
        await asyncio.sleep(delay)
        completion = completions[min(request.messages.count(b'{"echo":1}'), len(completions) - 1)]
        message = Message("assistant", completion) if isinstance(completion, str) else completion
        return EndpointResponse(message, Turn(0, 1, StopReason.DONE, 0, time.time()), b'{"echo":1}')

    return generate


def create_runner(group_size=2, **env_settings):
    """Return an episode runner and the tasks for `env_settings`."""
    settings = EnvSettings(**env_settings)
    tasks = settings.load_tasks()
    factory = settings.spec.create_factory(tasks, group_size)
    return EpisodeRunner(factory.make_env, None, 0, 0, 0, settings.timeout, factory.reset_has_timeout), tasks


def run_task(runner, task, *completions, group_size=1, delay=0.0):
    """Return the episodes of one group of `task`, run on a new event loop."""
    generate = script_completions(*completions, delay=delay)

    async def run_and_close():
        try:
            return await runner.run_group(GroupSpec("g", task, group_size), generate)
        finally:
            # An idle OpenEnv connection would outlive the event loop, and keep the server at capacity.
            if config := getattr(runner.make_env, "keywords", {}).get("config"):
                config.pool.close()

    return asyncio.run(run_and_close()).episodes


def run_episodes(*completions, group_size=1, delay=0.0, **env_settings):
    """Return the episodes of one group of the first task for `env_settings`."""
    runner, tasks = create_runner(group_size, **env_settings)
    return run_task(runner, tasks[0], *completions, group_size=group_size, delay=delay)


def get_contents(episode, role="user"):
    return [message.content for message in episode.messages if message.role == role]
