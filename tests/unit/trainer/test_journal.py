from sample_episodes import TASKS, make_tool_episode

from rollout.run.directory import open_run
from rollout.types import Group
from trainer.journal import Journal
from trainer.settings import TrainSettings
from trainer.state import TrainState


def make_group(slot, reward):
    return Group(f"step-1-{slot}", TASKS[0], [make_tool_episode(TASKS[0], reward=reward)])


def test_journal_neither_duplicates_nor_replays_groups_of_superseded_process(tmp_path):
    with open_run(tmp_path, "train", TrainSettings(), TASKS) as run:
        superseded_journal, journal = Journal(run, TASKS), Journal(run, TASKS)
        journal.write_groups([make_group(0, 1)])
        superseded_journal.write_groups([make_group(0, 0), make_group(1, 0)])
        assert [group.id for group in Journal(run, TASKS).read_groups(1)] == ["step-1-0", "step-1-1"]
        journal.commit_step(TrainState(1), {})
        assert [group.episodes[0].reward for group in Journal(run, TASKS).read_groups(1)] == [1]


def test_journal_round_trip_preserves_group(tmp_path):
    expected = make_group(0, 0.3)
    with open_run(tmp_path, "train", TrainSettings(), TASKS) as run:
        Journal(run, TASKS).write_groups([expected])
        [group] = Journal(run, TASKS).read_groups(1)
    assert (group.task, repr(group.episodes)) == (expected.task, repr(expected.episodes))
