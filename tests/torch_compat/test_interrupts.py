import signal
import subprocess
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
    interrupts.install_hook()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Finalised(lambda: signal.raise_signal(signal.SIGINT))
            time.sleep(PATIENCE)
    finally:
        signal.signal(signal.SIGINT, previous)
    Finalised(lambda: 1 / 0)
    assert passed_on == [ZeroDivisionError]


def test_the_first_pool_installs_the_hook_and_an_import_does_not():
    program = """
import sys
from onemesh.comm.settings import Settings
from onemesh.runtime.controller import api
assert sys.unraisablehook is sys.__unraisablehook__
api.Pool(None, 1.0, Settings())
hook = sys.unraisablehook
api.Pool(None, 1.0, Settings())
assert sys.unraisablehook is hook is not sys.__unraisablehook__
"""
    subprocess.run([sys.executable, "-c", program], check=True)
