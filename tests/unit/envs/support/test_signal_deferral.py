import signal

import pytest

from envs.support.signals import Abort, Terminated, defer_interrupts, raise_on_sigterm


@pytest.mark.parametrize(
    ("signal_numbers", "expected_error", "should_finish"),
    [
        ([signal.SIGINT], KeyboardInterrupt, True),
        ([signal.SIGTERM, signal.SIGTERM], Terminated, True),
        ([signal.SIGINT, signal.SIGTERM], KeyboardInterrupt, True),
        ([signal.SIGINT, signal.SIGINT], Abort, False),
        ([signal.SIGTERM, signal.SIGINT], Abort, False),
    ],
)
def test_defer_interrupts_defers_signals_until_a_later_ctrl_c(signal_numbers, expected_error, should_finish):
    has_finished = False
    with pytest.raises(KeyboardInterrupt) as raised, raise_on_sigterm(), defer_interrupts():
        for signal_number in signal_numbers:
            signal.raise_signal(signal_number)
        has_finished = True
    assert (raised.type, has_finished) == (expected_error, should_finish)
