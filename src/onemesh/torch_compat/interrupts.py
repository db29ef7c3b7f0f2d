"""Patches `sys.unraisablehook`, so that a Ctrl-C that lands in a finaliser is not lost.

Python drops what `__del__` or a weakref callback raises, even KeyboardInterrupt, and tells only that hook. Each of our
tensors has a finaliser that frees its pieces, so a training loop is often inside one. The first pool installs the hook.
"""

import _thread
import signal
import sys
import threading
import time


def install_hook() -> None:
    """From now on, a Ctrl-C that lands in a finaliser is delivered again."""
    previous = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            # Not `threading`, whose start waits: the signal must not land in this hook too.
            _thread.start_new_thread(_interrupt, (threading.get_ident(),))
        else:
            previous(dropped)

    sys.unraisablehook = hook


def _interrupt(thread: int) -> None:
    time.sleep(0.01)
    signal.pthread_kill(thread, signal.SIGINT)
