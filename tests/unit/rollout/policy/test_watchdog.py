import asyncio

import pytest

from rollout.policy import watchdog


@pytest.mark.parametrize(("engine_dies", "expected_error"), [(True, RuntimeError), (False, asyncio.CancelledError)])
def test_watchdog_fails_pending_call_only_if_engine_dies(engine_dies, expected_error, monkeypatch):
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.01)

    async def run_calls():
        engine_died = asyncio.Event()
        guard_call = watchdog.Watchdog(engine_died.is_set).guard_call
        pending_call = asyncio.create_task(guard_call(asyncio.Event().wait()))
        assert await guard_call(asyncio.sleep(0.05, "result")) == "result"
        assert not pending_call.done()
        engine_died.set() if engine_dies else pending_call.cancel()
        with pytest.raises(expected_error):
            await asyncio.wait_for(pending_call, 30)

    asyncio.run(run_calls())
