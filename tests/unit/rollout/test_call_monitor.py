from types import SimpleNamespace

import pytest

from rollout.call_monitor import CallMonitor


@pytest.mark.parametrize(("finish_time", "expected_tasks"), [(10, ["queued", "hung"]), (90, ["hung"])])
def test_call_monitor_reports_queued_call_only_if_no_other_finishes(finish_time, expected_tasks, monkeypatch):
    monitor, clock = CallMonitor(), iter([0, 0, 0, finish_time, 95, 100])
    monkeypatch.setattr("rollout.call_monitor.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monitor.start_call("hung", "step")
    monitor.start_call("queued", "reset", queues=True)
    monitor.finish_call(monitor.start_call("finished", "step"))
    monitor.start_call("recent", "step")
    assert [call.task_id for call in monitor.list_slow_calls(60)] == expected_tasks


@pytest.mark.parametrize(
    ("reply_time", "is_waiting", "is_slow"), [(90, False, False), (10, True, False), (10, False, True)]
)
def test_agent_is_slow_only_without_a_recent_or_running_model_call(reply_time, is_waiting, is_slow, monkeypatch):
    monitor, clock = CallMonitor(), iter([0, 100])
    monkeypatch.setattr("rollout.call_monitor.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monitor.start_call("t", "agent", True, SimpleNamespace(last_reply_time=reply_time, is_waiting=is_waiting))
    assert bool(monitor.list_slow_calls(60)) == is_slow
