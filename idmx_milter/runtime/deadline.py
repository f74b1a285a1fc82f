"""Ends the process if its event loop stops turning.

Postfix waits for a daemon that hangs, and carries on without one that is dead. The kernel keeps
the timer and its signal is SIGKILL, so it works whatever holds the interpreter's lock, and on a
process that SIGSTOP has stopped.
"""

import asyncio
import ctypes
import faulthandler
import os
import signal
import time

_SIGEV_SIGNAL = 0


class _SignalEvent(ctypes.Structure):
    """struct sigevent, with room for the members that are not used."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("unused", ctypes.c_char * 64),
    )


def die_when_hung(seconds: int) -> None:
    loop, timer = asyncio.get_running_loop(), ctypes.c_void_p()
    library = ctypes.CDLL("librt.so.1", use_errno=True)  # Python does not offer timer_create(2)
    event = _SignalEvent(number=signal.SIGKILL, notify=_SIGEV_SIGNAL)
    if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), f"timer_create: {os.strerror(ctypes.get_errno())}")
    once = (ctypes.c_long * 4)(0, 0, seconds, 0)  # struct itimerspec
    step = min(1, seconds / 8)
    faulthandler.register(signal.SIGALRM)

    def postpone() -> None:
        library.timer_settime(timer, 0, once, None)
        signal.setitimer(signal.ITIMER_REAL, seconds - 0.1)  # prints where it hangs, before the end
        loop.call_later(step - loop.time() % step, postpone)  # it shares the chores' wake-up

    postpone()
