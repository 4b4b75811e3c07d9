"""One process's connections to a set of OpenEnv servers. Episodes acquire them in FIFO order."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from envs.errors import EpisodeError, EpisodeRestartError, InputError, RolloutError
from envs.openenv.client import Connection, EnvironmentCreationError, ServerCapacityError
from envs.openenv.server_process import ServerProcess
from envs.support.auth import read_client_token

UNREACHABLE_TIMEOUT_SECONDS = 300
"""How long episodes wait when no server responds."""
RESTART_TIMEOUT_SECONDS = 30
"""How long a server of `env.command` may stay at capacity, with no connection in the pool, before it is restarted."""
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2
# Other processes may need the slot, so a connection closes when idle, and on a contended server after its time slice.
_IDLE_TIMEOUT_SECONDS, _TIME_SLICE_SECONDS = 2, 10


@dataclass(eq=False)
class _Server:
    source: str | ServerProcess
    connections: set[Connection] = field(default_factory=set)
    connect_task: asyncio.Task[None] | None = None
    has_responded: bool = False
    is_contended: bool = False
    """Whether workers compete for its slots."""
    next_attempt_at: float = 0


class ConnectionPool:
    def __init__(
        self,
        urls: Sequence[str],
        command: str | None,
        timeout: float,
        is_shared: bool = False,
        tokens: dict[str, str] | None = None,
    ) -> None:
        """Wait up to `timeout` seconds for a server at capacity. If `is_shared`, other workers use the same servers.

        `tokens` are by URL. They are read here and pickled, since a worker may lack the driver's environment variables.
        """
        self._tokens = {url: read_client_token(url) for url in urls} if tokens is None else tokens
        self._init_arguments = urls, command, timeout, is_shared, self._tokens
        self._servers = [_Server(ServerProcess(command))] if command else [_Server(url) for url in urls]
        self._timeout, self._is_shared = timeout, is_shared and not command
        self._waiters: deque[asyncio.Future[Connection]] = deque()
        self._idle_timers: dict[Connection, asyncio.TimerHandle] = {}
        self._connecting_count = 0
        self._last_connected_at = self._last_response_at = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return ConnectionPool, self._init_arguments

    async def acquire(self) -> Connection:
        """Return a connection, which the caller must pass to `release`."""
        if self._idle_timers:
            connection, timer = self._idle_timers.popitem()
            timer.cancel()
            return connection
        if not self._waiters:
            self._last_connected_at = self._last_response_at = time.monotonic()
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        for server in self._servers:
            if not server.connect_task or server.connect_task.done():
                server.connect_task = asyncio.create_task(self._connect_for_waiters(server))
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not (waiter.cancelled() or waiter.exception()):
                self.release(waiter.result())
            raise

    def release(self, connection: Connection) -> None:
        server, now = self._find_server(connection), time.monotonic()
        self._last_connected_at = self._last_response_at = now
        if server.is_contended and connection.was_used and now - connection.opened_at > _TIME_SLICE_SECONDS:
            server.next_attempt_at, connection.is_reusable = now + 3 * _MIN_BACKOFF_SECONDS, False
        if not connection.is_reusable:
            return self._close_connection(connection)
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                return waiter.set_result(connection)
        delay = _MIN_BACKOFF_SECONDS if server.is_contended else _IDLE_TIMEOUT_SECONDS
        self._idle_timers[connection] = asyncio.get_running_loop().call_later(delay, self._close_connection, connection)
        return None

    def close(self) -> None:
        for server in self._servers:
            if server.connect_task:
                server.connect_task.cancel()
            for connection in list(server.connections):
                self._close_connection(connection)
            if isinstance(server.source, ServerProcess):
                server.source.close()

    def _find_server(self, connection: Connection) -> _Server:
        return next(server for server in self._servers if connection in server.connections)

    def _close_connection(self, connection: Connection) -> None:
        if timer := self._idle_timers.pop(connection, None):
            timer.cancel()
        self._find_server(connection).connections.remove(connection)
        connection.close()

    async def _connect_for_waiters(self, server: _Server) -> None:
        """Open connections to `server` while episodes wait, in batches that double in size until an attempt fails."""
        batch_size, backoff, failed_at, count_at_failure = 1, _MIN_BACKOFF_SECONDS, 0.0, 0
        try:
            while self._waiters:
                now, count = time.monotonic(), min(batch_size, len(self._waiters) - self._connecting_count)
                # Back off exponentially after a failure, unless this process has since freed a slot on the server.
                is_backing_off = 0 < count_at_failure <= len(server.connections) and now < failed_at + backoff
                if count < 1 or is_backing_off or now < server.next_attempt_at:
                    await asyncio.sleep(_MIN_BACKOFF_SECONDS)
                    continue
                url = (
                    server.source
                    if isinstance(server.source, str)
                    else server.source.ensure_running(server.has_responded)
                )
                self._connecting_count += count
                results = await asyncio.gather(*(self._open_connection(server, url) for _ in range(count)))
                if error := next(filter(None, results), None):
                    batch_size, backoff = 1, min(2 * backoff, _MAX_BACKOFF_SECONDS)
                    failed_at, count_at_failure = time.monotonic(), len(server.connections)
                    delay = _MIN_BACKOFF_SECONDS if isinstance(error, ServerCapacityError) else backoff / 4
                    server.next_attempt_at = failed_at + delay
                    self._check_connect_timeout(error)
                    if isinstance(server.source, ServerProcess):
                        self._check_server_process(server, server.source, error)
                else:
                    batch_size, backoff, count_at_failure = 2 * count, _MIN_BACKOFF_SECONDS, 0
        except Exception as fatal_error:
            while self._waiters:
                if not (waiter := self._waiters.popleft()).done():
                    waiter.set_exception(fatal_error)

    async def _open_connection(self, server: _Server, url: str) -> RolloutError | None:
        """Add a connection to the pool, or return the error of an attempt that may be retried."""
        try:
            async with asyncio.timeout(self._timeout):
                connection = await Connection.open(url, self._tokens.get(url, ""))
        except ServerCapacityError as error:
            server.is_contended, server.has_responded = self._is_shared, True
            self._last_response_at = time.monotonic()
            return error
        except EpisodeRestartError as error:
            return error
        except TimeoutError:
            return EpisodeRestartError(f"{url} did not respond within env.timeout ({self._timeout:g} s)")
        finally:
            self._connecting_count -= 1
        server.has_responded = True
        server.connections.add(connection)
        self.release(connection)
        return None

    def _check_connect_timeout(self, last_error: RolloutError) -> None:
        if any(server.connections for server in self._servers):
            return
        timeouts = (self._last_connected_at, self._timeout), (self._last_response_at, UNREACHABLE_TIMEOUT_SECONDS)
        for started_at, timeout in timeouts:
            if time.monotonic() - started_at > timeout:
                logs = [
                    server.source.read_log_tail()
                    for server in self._servers
                    if isinstance(server.source, ServerProcess)
                ]
                message = f"Timed out after {timeout:g} s waiting for a WebSocket connection: {last_error}"
                raise EpisodeError("\n".join([message, *logs]), retryable=True)

    def _check_server_process(self, server: _Server, process: ServerProcess, error: RolloutError) -> None:
        if isinstance(error, EnvironmentCreationError) and not server.has_responded:
            raise InputError(f"env.command: {error}\n{process.read_log_tail()}")
        # This pool is the server's only client, so a step that never returned holds the slot.
        has_hung_step = isinstance(error, ServerCapacityError) and not server.connections
        if has_hung_step and time.monotonic() - self._last_connected_at > RESTART_TIMEOUT_SECONDS:
            process.close()
            self._last_connected_at = time.monotonic()
