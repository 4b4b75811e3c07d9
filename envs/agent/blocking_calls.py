"""Detection of a synchronous model call on the proxy's event loop, which would deadlock the env worker."""

import functools
import re
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from envs.errors import InputError

_SYNCHRONOUS_HTTPCORE = re.compile(r"httpcore\d*\._sync\.")
_guarded_connection: ContextVar[tuple[int, tuple[str | None, int | None]] | None] = ContextVar("guard", default=None)
"""The id of the event loop's thread, and the proxy's address."""


class _BlockingCall(BaseException):
    """It is no `Exception`, so that neither the client nor the agent retries the call."""


@contextmanager
def reject_blocking_calls(url: str) -> Iterator[None]:
    """Raise `InputError` if the block opens a blocking connection to `url` in this thread."""
    _install_audit_hook()
    parts = urlsplit(url)
    token = _guarded_connection.set((threading.get_ident(), (parts.hostname, parts.port)))
    try:
        yield
    except* _BlockingCall:
        raise InputError(
            "env.agent calls the model with a synchronous client, which blocks the event loop that serves the call. "
            "Use the parameter client, wrap the call in asyncio.to_thread, or run the agent with env.command."
        ) from None
    finally:
        _guarded_connection.reset(token)


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_check_connection)


def _check_connection(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        connection, address = arguments
        if _guarded_connection.get() == (threading.get_ident(), address) and _is_blocking(connection):
            connection.close()
            raise _BlockingCall


def _is_blocking(connection: socket.socket) -> bool:
    """Return whether `connection` blocks. httpcore's synchronous client makes it do so only after it has connected."""
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return connection.gettimeout() != 0 or any(map(_SYNCHRONOUS_HTTPCORE.match, module_names))
