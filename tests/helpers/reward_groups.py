"""Groups with reward functions, run on scripted completions without Ray."""

import asyncio
import itertools
import json
import time

from envs.messages import Message
from rollout.preflight import build_episode_runner
from rollout.rewards.judge import Judge
from rollout.settings import RolloutSettings
from rollout.types import EndpointResponse, GroupSpec, StopReason, Turn

QUESTION_ROW = {"question": "6 * 7?", "answer": 42, "level": 3}
ENDPOINT = {"base_url": "http://127.0.0.1:9/v1", "model": "unused"}
"""Selects the chat episode loop. No request is sent: the test provides `generate`."""
TRUNCATION_MARK = "..."


def write_rows(directory, *rows):
    (path := directory / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_group(directory, scripts, row=QUESTION_ROW, other_rows=(), **env):
    """Return the group in which episode n replies with the texts of `scripts[n]`, one token for each word."""
    settings = RolloutSettings(env={"tasks": write_rows(directory, row, *other_rows)} | env, policy=ENDPOINT)
    task, *_ = tasks = settings.env.load_tasks()
    runner, episode_numbers = build_episode_runner(settings, tasks, purpose="evaluation"), itertools.count()
    numbers_by_task = {}

    async def generate(request):
        if (current_task := asyncio.current_task()) not in numbers_by_task:
            numbers_by_task[current_task] = next(episode_numbers)
        script = scripts[numbers_by_task[current_task]]
        text = script[min(request.messages.count(b'{"echo":1}'), len(script) - 1)]
        stop_reason = StopReason.MAX_TOKENS if text.endswith(TRUNCATION_MARK) else StopReason.DONE
        turn = Turn(0, len(text.split()), stop_reason, 0, time.time())
        return EndpointResponse(Message.from_completion(text), turn, b'{"echo":1}')

    async def run_and_close():
        try:
            return await runner.run_group(GroupSpec(task.task_id, task, len(scripts)), generate)
        finally:
            for term in runner.scorer.terms:
                if isinstance(term.function, Judge):
                    await term.function._client.close()

    return asyncio.run(run_and_close())


def get_rewards(group):
    return [episode.reward for episode in group.episodes]
