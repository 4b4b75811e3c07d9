import asyncio

import pytest

from envs.errors import EpisodeError
from envs.tasks import Task
from rollout.agent_verifier import AgentVerifier
from rollout.types import NO_TOKENS, Episode, Group, StopReason

BUG = "The agent failed. Its traceback ends with:\nKeyError: 'typo'"


async def finish_group(tick_count, error, stop_reason):
    for _ in range(tick_count):
        await asyncio.sleep(0)
    if isinstance(error, Exception):
        raise error
    return Group("g", Task(task_id="t", prompt="?"), [Episode(NO_TOKENS, [], [], (), 0, stop_reason, 0, error=error)])


def list_scored(verifier, *groups, stop_reason=StopReason.DONE):
    """Run the (label, error) `groups` concurrently, to finish in order. Return whether each one is scored."""

    async def run_groups():
        calls = [
            verifier.verify_group(label, finish_group(index + 1, error, stop_reason))
            for index, (label, error) in enumerate(groups)
        ]
        return await asyncio.gather(*calls, return_exceptions=True)

    outcomes = asyncio.run(run_groups())
    assert all(isinstance(outcome, Group | EpisodeError) for outcome in outcomes)
    return [isinstance(outcome, Group) for outcome in outcomes]


def test_crashes_of_an_agent_that_never_finishes_are_not_scored():
    verifier = AgentVerifier()
    assert list_scored(verifier, ("", BUG), ("", BUG), ("", EpisodeError("killed"))) == [False] * 3
    assert list_scored(verifier, ("", BUG)) == [False]


def test_crashes_before_and_after_a_finished_episode_are_scored():
    verifier = AgentVerifier()
    assert list_scored(verifier, ("", BUG), ("", None), ("", BUG)) == [True] * 3
    assert list_scored(verifier, ("", BUG)) == [True]


def test_another_environment_does_not_verify_an_agent():
    assert list_scored(AgentVerifier(), ("agent", BUG), ("other", None), ("agent", BUG)) == [False, True, False]


@pytest.mark.parametrize(
    ("error", "stop_reason"),
    [
        ("agents.exceptions.ModelBehaviorError: Tool foo not found", StopReason.DONE),
        ("agents.exceptions.MaxTurnsExceeded: Max turns (10) exceeded", StopReason.DONE),
        (BUG, StopReason.MAX_TURNS),
    ],
)
def test_crash_that_only_the_model_causes_is_scored_at_once(error, stop_reason):
    assert list_scored(AgentVerifier(), ("", error), stop_reason=stop_reason) == [True]
