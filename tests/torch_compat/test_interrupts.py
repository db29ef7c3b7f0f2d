import signal
import sys
import time

import pytest

from onemesh.torch_compat import interrupts
from tests.processes import PATIENCE


class Finalised:
    def __init__(self, action):
        self.action = action

    def __del__(self):
        self.action()


def test_ctrl_c_in_a_finaliser_is_not_lost_and_other_errors_are_passed_on(monkeypatch):
    passed_on = []
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: passed_on.append(dropped.exc_type))
    interrupts.keep()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Finalised(lambda: signal.raise_signal(signal.SIGINT))
            time.sleep(PATIENCE)
    finally:
        signal.signal(signal.SIGINT, previous)
    Finalised(lambda: 1 / 0)
    assert passed_on == [ZeroDivisionError]
