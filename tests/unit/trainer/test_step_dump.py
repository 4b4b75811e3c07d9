from types import SimpleNamespace

import pytest
from sample_episodes import TASKS, make_agent_episode

from envs.mixture import add_label
from rollout.agent_verifier import AgentVerifier
from rollout.run.directory import open_run
from rollout.types import Group, GroupSpec, StopReason
from trainer.settings import TrainSettings
from trainer.step_dump import StepDump

FINISHED = make_agent_episode(TASKS[0])
EPISODES_BY_LABEL = {
    "crashed": FINISHED._replace(error="KeyError: 'typo'"),
    "finished": FINISHED,
    "truncated": FINISHED._replace(stop_reason=StopReason.MAX_TOKENS),
}


def make_service():
    return SimpleNamespace(
        runner=SimpleNamespace(tokenizer=None),
        placement=SimpleNamespace(backend="embedded"),
        dispatcher=SimpleNamespace(agent_verifier=AgentVerifier()),
    )


@pytest.mark.parametrize(
    ("finished_steps", "expected"), [(0, set()), (1, set()), (2, {"finished"}), (3, {"finished", "truncated"})]
)
def test_resumed_run_keeps_agents_verified_by_its_committed_steps(finished_steps, expected, tmp_path):
    tasks = [add_label(TASKS[0], label) for label in EPISODES_BY_LABEL]
    mixture = [{"label": label, "name": "agent"} for label in EPISODES_BY_LABEL]
    with open_run(tmp_path, "train", TrainSettings(group_size=1, env={"mixture": mixture}), tasks) as run:
        dump = StepDump(run, 1, 0, make_service())
        for step, task in enumerate(tasks, 1):
            dump.write_step(step, [GroupSpec("g", task, 1)], [Group("g", task, [EPISODES_BY_LABEL[task.label]])], {})
        StepDump(run, 1, finished_steps, service := make_service())
    assert service.dispatcher.agent_verifier.verified_labels == expected
