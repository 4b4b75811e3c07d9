import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.errors import EpisodeError
from rollout.cluster.poison_tasks import PoisonTaskDetector


@given(st.integers(1, 200), st.sets(st.integers(0, 199), max_size=3), st.randoms(use_true_random=False))
def test_poison_task_detector_quarantines_only_crashing_tasks(task_count, poison_indices, random):
    """The worst case: a poison task crashes its actor before any colocated task finishes."""
    detector, pending = PoisonTaskDetector("worker"), [str(index) for index in range(task_count)]
    poison_tasks = {str(index) for index in poison_indices if index < task_count}
    crash_count, quarantined = 0, set()
    while pending:
        random.shuffle(pending)
        running = []
        while pending and detector.can_colocate(pending[-1], running):
            try:
                detector.check_not_quarantined(task := pending.pop())
                running.append(task)
            except EpisodeError:
                quarantined.add(task)
        if poison_tasks.intersection(running):
            detector.record_crash(running, "exit")
            crash_count, pending = crash_count + 1, pending + running
        else:
            for task in running:
                detector.clear_suspect(task)
    assert quarantined == poison_tasks
    assert crash_count <= 8 * len(poison_tasks)


def test_poison_task_detector_resets_crash_count_on_success():
    detector = PoisonTaskDetector("worker")
    for _ in range(5):
        detector.clear_suspect("a")
        for _ in range(2):
            detector.record_crash(["a"], "preempted")
            detector.check_not_quarantined("a")
    detector.record_crash(["a"], "preempted")
    with pytest.raises(EpisodeError, match="crashed its worker 3 times while running alone: preempted"):
        detector.check_not_quarantined("a")
