"""Stopping on Ctrl-C or SIGTERM, and deferring both while a step is partially applied."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Abort(KeyboardInterrupt):
    """A second Ctrl-C, which stops immediately without saving."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which schedulers send before SIGKILL. It stops a run as Ctrl-C does."""


@contextmanager
def handle_signal(signal_number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    """Install `handler` for the duration of the block. Outside the main thread, do nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous or signal.SIG_DFL)


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Raise `Terminated` on the first SIGTERM. Later ones are ignored: launchers forward copies of one signal."""
    has_received = False

    def raise_once(*_: object) -> None:
        nonlocal has_received
        if not has_received:
            has_received = True
            raise Terminated

    with handle_signal(signal.SIGTERM, raise_once):
        yield


@contextmanager
def block_sigterm() -> Iterator[None]:
    """Block SIGTERM in this thread. The processes that it starts meanwhile, and their children, keep it blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def unblock_sigterm() -> None:
    """Undo an inherited `block_sigterm` in this thread, so that the processes that it starts can be terminated."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer Ctrl-C and SIGTERM to the end of the block. A Ctrl-C after either raises `Abort` at once."""
    deferred_signal: int | None = None

    def defer_signal(signal_number: int, _: object) -> None:
        nonlocal deferred_signal
        if deferred_signal is None:
            deferred_signal = signal_number
            log.info("Stopping once this step is saved. Press Ctrl-C to stop now.")
        elif signal_number == signal.SIGINT:
            raise Abort

    try:
        with handle_signal(signal.SIGINT, defer_signal), handle_signal(signal.SIGTERM, defer_signal):
            yield
    except Exception as error:
        if deferred_signal:  # The block is incomplete, so neither saving nor recovery is safe.
            raise Abort from error
        raise
    if deferred_signal:
        signal.raise_signal(deferred_signal)
