"""A relay from a loopback port in the agent's network namespace to the proxy's Unix socket.

A short script in the sandbox opens the port and passes the listening socket to this process, so that no process has to
stay in the sandbox, and the port accepts connections before the agent starts.
"""

import asyncio
import errno
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

_MAX_CONNECTIONS = 64
"""The limit for one agent, which cannot exhaust the worker's descriptors. Further connections wait."""
_PYTHON = Path(sys.base_prefix, "bin", f"python3.{sys.version_info.minor}")
# `_socket` imports several times faster than `socket`.
_LISTEN_SCRIPT = """
import _socket, sys
listener, channel = _socket.socket(), _socket.socket(fileno=int(sys.argv[2]))
listener.bind(("127.0.0.1", int(sys.argv[1])))
listener.listen(1024)
channel.sendmsg([b"0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))])
"""
LISTEN_COMMAND = (str(_PYTHON), "-I", "-S", "-c", _LISTEN_SCRIPT)
"""A command whose arguments are a port, and the descriptor of a Unix socket over which it sends the listener."""
LISTEN_COMMAND_PATHS = (_PYTHON, Path(sys.base_prefix, sys.platlibdir))


class Relay:
    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self._waiting_clients: set[socket.socket] = set()
        self._last_traffic_time = time.monotonic()
        self.has_response = False

    @property
    def idle_seconds(self) -> float:
        """The time since the last traffic, or 0 while the agent waits for the proxy."""
        return 0 if self._waiting_clients else time.monotonic() - self._last_traffic_time

    async def serve(self, channel: socket.socket) -> None:
        """Relay the connections of the listener that arrives on `channel`, until cancelled."""
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONNECTIONS)
        with channel, await _receive_socket(channel) as listener:
            listener.setblocking(False)
            async with asyncio.TaskGroup() as tasks:
                while await slots.acquire():
                    client, _ = await loop.sock_accept(listener)
                    tasks.create_task(self._relay_connection(client)).add_done_callback(lambda _: slots.release())

    async def _relay_connection(self, client: socket.socket) -> None:
        with client, socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as proxy:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # With a full backlog, a Unix socket fails instead of connecting later. Other errors end both copies.
            while proxy.connect_ex(self._socket_path) == errno.EAGAIN:
                await asyncio.sleep(0.01)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._copy_bytes(client, proxy, is_request=True))
                await self._copy_bytes(proxy, client, is_request=False)
            self._waiting_clients.discard(client)

    async def _copy_bytes(self, source: socket.socket, destination: socket.socket, *, is_request: bool) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await loop.sock_recv(source, 2**16):
                self._last_traffic_time = time.monotonic()
                if is_request:
                    self._waiting_clients.add(source)
                else:
                    self._waiting_clients.discard(destination)
                    self.has_response = True
                await loop.sock_sendall(destination, data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_WR)


async def _receive_socket(channel: socket.socket) -> socket.socket:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(channel, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(channel)
    _, [descriptor], _, _ = socket.recv_fds(channel, 1, 1)
    (listener := socket.socket(fileno=descriptor)).set_inheritable(False)
    return listener
