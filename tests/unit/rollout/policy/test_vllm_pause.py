import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rollout.policy.vllm_pause import PauseController


class StubEngine:
    """Enforces the order of calls that vLLM's engine requires."""

    is_paused, has_cache = False, True

    async def pause_generation(self, *, mode, clear_cache):
        assert (mode, clear_cache) == ("keep", False)
        self.is_paused = True

    async def resume_generation(self):
        assert self.has_cache
        self.is_paused = False

    async def release_kv_cache_memory(self):
        assert self.is_paused and self.has_cache
        self.has_cache = False

    async def wake_up(self, tags):
        assert tags == ["kv_cache"] and not self.has_cache
        self.is_paused, self.has_cache = False, True


@given(st.lists(st.tuples(st.sampled_from(["weights", "learner"]), st.booleans())), st.booleans())
def test_engine_is_paused_while_any_reason_is_held(calls, releases_cache):
    async def main():
        engine, is_held = StubEngine(), {}
        controller = PauseController(engine, releases_cache=releases_cache)
        for reason, is_acquired in calls:
            await (controller.acquire if is_acquired else controller.release)(reason)
            is_held[reason] = is_acquired
            assert engine.is_paused == any(is_held.values())
            if is_held.get("learner"):
                assert engine.has_cache != releases_cache

    asyncio.run(main())
