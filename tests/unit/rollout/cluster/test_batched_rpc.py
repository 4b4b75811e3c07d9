import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.cluster.batched_rpc import ActorUnavailableError, BatchedRpcClient, BatchedRpcServer, RemoteError


async def yield_to_event_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9), st.integers(0, 9)), max_size=20), st.integers(0, 3))
def test_rpc_client_gets_response_to_each_request_for_any_timing(plans, latency):
    async def handle_request(request):
        await yield_to_event_loop(plans[request][2])
        return [request]

    async def main():
        server = BatchedRpcServer(handle_request)

        async def call_with_latency(*arguments):
            await yield_to_event_loop(latency)
            responses = await server.exchange_messages(*arguments)
            await yield_to_event_loop(latency)
            return responses

        clients = [BatchedRpcClient(call_with_latency), BatchedRpcClient(call_with_latency)]

        async def send_after_delay(index, client_index, delay, _):
            await yield_to_event_loop(delay)
            return await clients[client_index].send_request(index)

        async with asyncio.timeout(30):
            return await asyncio.gather(*(send_after_delay(index, *plan) for index, plan in enumerate(plans)))

    assert asyncio.run(main()) == [[index] for index in range(len(plans))]


def test_rpc_client_batches_ready_requests_and_fast_ones_do_not_wait_for_slow():
    async def main():
        release, batch_sizes = asyncio.Event(), []

        async def handle_request(request):
            if request == 0:
                await release.wait()
            if request == 1:
                raise ValueError("bad")
            return [request]

        server = BatchedRpcServer(handle_request)
        client = BatchedRpcClient(
            lambda name, requests: batch_sizes.append(len(requests)) or server.exchange_messages(name, requests)
        )
        slow, failing, *fast = [asyncio.create_task(client.send_request(index)) for index in range(8)]
        assert await asyncio.gather(*fast) == [[index] for index in range(2, 8)]
        with pytest.raises(RemoteError, match="ValueError: bad"):
            await failing
        release.set()
        assert await slow == [0]
        assert [size for size in batch_sizes if size] == [8]

    asyncio.run(main())


def test_rpc_client_raises_actor_unavailable_on_timeout():
    client = BatchedRpcClient(BatchedRpcServer(lambda _: asyncio.Event().wait()).exchange_messages, timeout=0.01)
    with pytest.raises(ActorUnavailableError, match=r"it was unresponsive for env\.timeout"):
        asyncio.run(client.send_request(0))


@given(st.integers(0, 12))
def test_rpc_cancellation_leaves_no_task_or_call_for_any_timing(iteration_count):
    async def main():
        server = BatchedRpcServer(lambda seconds: asyncio.sleep(seconds, "response"))
        client = BatchedRpcClient(server.exchange_messages)
        long_request, short_request = (asyncio.create_task(client.send_request(seconds)) for seconds in (600, 0))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        long_request.cancel()
        async with asyncio.timeout(30):
            assert await short_request == "response"
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0)
        assert not any(mailbox.running for mailbox in server._mailboxes.values())

    asyncio.run(main())
