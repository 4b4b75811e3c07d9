import asyncio

from rollout.cluster.batched_rpc import ReplicaError
from rollout.cluster.replica_route import ReplicaRoute


def test_requests_move_to_the_next_replica_and_a_late_failure_does_not_unassign_it():
    async def run_requests():
        late_failure = asyncio.Event()

        async def send_request(name, request):
            if name == "dead":
                await (late_failure.wait() if request == "late" else asyncio.sleep(0))
                raise ReplicaError(f"{request} failed")
            return f"{request} on {name}"

        route = ReplicaRoute(send_request)
        responses = asyncio.gather(route.generate("early"), route.generate("late"))
        cause = await route.use_replica("dead")
        assignment = asyncio.create_task(route.use_replica("new"))
        await asyncio.sleep(0)
        late_failure.set()
        return cause, await asyncio.wait_for(responses, 10), assignment.done()

    assert asyncio.run(run_requests()) == ("early failed", ["early on new", "late on new"], False)
