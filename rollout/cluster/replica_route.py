"""Requests to policy replicas, and failover to another replica for agents, whose work cannot cheaply be repeated."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import ray

from rollout.cluster.actor_pool import ActorPool, PooledActor
from rollout.cluster.batched_rpc import BatchedRpcClient, RemoteError, ReplicaError
from rollout.types import GroupSpec


class ReplicaClients:
    """One event loop's RPC clients of the policy replicas."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._clients: dict[str, BatchedRpcClient] = {}

    async def send_request(self, name: str, request: Any) -> Any:
        """Return the response of the replica `name`. Lookup by name means that a new replica needs no registration."""
        if name not in self._clients:
            try:
                rpc = ray.get_actor(name).exchange_messages.remote
            except ValueError:
                raise ReplicaError("its process died") from None
            self._clients[name] = BatchedRpcClient(rpc, self._timeout)
        try:
            return await self._clients[name].send_request(request)
        except RemoteError as error:
            self._clients.pop(name, None)
            raise ReplicaError(str(error)) from None


class RoutedGroup(NamedTuple):
    """A request to run `spec` on the replicas that are assigned to `route_id`."""

    route_id: str
    spec: GroupSpec


class ReplicaAssignment(NamedTuple):
    """A request to use `replica_name` for `route_id`. Its response is the cause of that replica's failure."""

    route_id: str
    replica_name: str


class ReplicaRoute:
    """The current replica of one group, in its env worker."""

    def __init__(self, send_request: Callable[[str, Any], Awaitable[Any]]) -> None:
        self._send_request, self._is_assigned = send_request, asyncio.Event()

    async def use_replica(self, name: str) -> str:
        """Send requests to the replica `name` until it fails, and return the cause."""
        failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._name, self._failure = name, failure
        self._is_assigned.set()
        return await failure

    async def generate(self, request: Any) -> Any:
        """Return the response to `request`, which is sent again to the next replica if the current one fails."""
        while True:
            await self._is_assigned.wait()
            failure = self._failure
            try:
                return await self._send_request(self._name, request)
            except ReplicaError as error:
                if failure is self._failure:
                    self._is_assigned.clear()
                if not failure.done():
                    failure.set_result(str(error))


class DriverRoute:
    """The current replica of one group that has no env worker. It runs on the event loop of `pool`.

    The replica is held only during a request, so an idle agent never delays another group.
    """

    def __init__(self, pool: ActorPool, clients: ReplicaClients, spec: GroupSpec) -> None:
        self._pool, self._clients, self._spec = pool, clients, spec._replace(size=1)
        self._replica: PooledActor | None = None

    async def generate(self, request: Any) -> Any:
        """Return the response to `request`, which is sent again to another replica if the current one fails."""
        while True:
            replica = self._replica = await self._pool.acquire_actor(self._spec, self._replica)
            try:
                response = await self._clients.send_request(replica.name, request)
            except ReplicaError as error:
                self._pool.mark_failed(replica, str(error))
            else:
                self._pool.record_success(self._spec)
                return response
            finally:
                self._pool.release_actor(replica, self._spec)
