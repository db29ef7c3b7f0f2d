"""Python drops an exception that is raised in a finaliser, even Ctrl-C's. Every tensor here has one."""

import _thread
import signal
import sys
import threading
import time
from typing import Any


def keep() -> None:
    """From now on, a Ctrl-C that lands in a finaliser is delivered again."""
    previous = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            # Not `threading`, whose start waits: the signal must not land in this hook too.
            _thread.start_new_thread(_interrupt, (threading.get_ident(),))
        else:
            previous(dropped)

    sys.unraisablehook = hook


def _interrupt(thread: int) -> None:
    time.sleep(0.01)
    signal.pthread_kill(thread, signal.SIGINT)
