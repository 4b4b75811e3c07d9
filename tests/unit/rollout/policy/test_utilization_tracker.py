import asyncio
from types import SimpleNamespace

from rollout.policy.utilization import UtilizationTracker


def test_utilization_tracker_counts_overlapping_requests_once_and_resets_on_read():
    async def main():
        now, completions = 0, [asyncio.Future() for _ in range(3)]
        policy = SimpleNamespace(generate=completions.__getitem__, prompt_tokens=100, cached_tokens=60)
        tracker, calls = UtilizationTracker(policy, lambda: now), []
        for event_time, is_start, index in [(1, True, 0), (2, True, 1), (3, False, 0), (5, False, 1), (8, True, 2)]:
            now = event_time
            if is_start:
                calls.append(asyncio.create_task(tracker.generate(index)))
            else:
                completions[index].set_result(None)
            await asyncio.sleep(0)
        now = 10
        assert tracker.read_stats() == (6, 100, 60)
        now, policy.prompt_tokens = 11, 130
        calls[2].cancel()
        await asyncio.sleep(0)
        now = 20
        assert tracker.read_stats() == (1, 30, 0)

    asyncio.run(main())
