"""End a process that is stuck with the GIL held, where no Python thread can run.

A POSIX timer sends a real-time signal that nothing else uses. faulthandler prints the tracebacks,
and then passes the signal on to its default action, which ends the process. faulthandler's own
timer, ``alarm`` and ``setitimer`` exist once in a process, so they are left to the user.
"""

import contextlib
import ctypes
import faulthandler
import functools
import signal
import sys
import threading
from collections.abc import Iterator

_CLOCK_MONOTONIC = 1
_SIGEV_SIGNAL = 0
_LONGEST = 2**31 - 1
_STDERR = 2
_choosing = threading.Lock()


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("rest", ctypes.c_byte * 64),
    )


class _SigAction(ctypes.Structure):
    _fields_ = (("handler", ctypes.c_void_p), ("rest", ctypes.c_byte * 256))


@contextlib.contextmanager
def exit_after(seconds: float) -> Iterator[None]:
    """Kill the process if the block overruns. Where there is no timer to be had, just run it."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux":  # As are these structures, and NCCL.
            with contextlib.suppress(OSError):
                _start_timer(seconds, _take_signal(undo), undo)
        yield


@functools.cache
def _library() -> ctypes.CDLL:
    """The C library, whose timers were in one of their own before glibc 2.34."""
    loaded = ctypes.CDLL(None)
    return loaded if hasattr(loaded, "timer_create") else ctypes.CDLL("librt.so.1")


def _take_signal(undo: contextlib.ExitStack) -> int:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with _choosing:
        for number in range(signal.SIGRTMAX, signal.SIGRTMIN - 1, -1):
            if number not in blocked and _has_default_action(number):
                faulthandler.register(number, _STDERR, chain=True)
                undo.callback(faulthandler.unregister, number)
                return number
    return signal.SIGKILL


def _has_default_action(number: int) -> bool:
    # ``signal.getsignal`` misses the handlers that C code sets, faulthandler's among them.
    action = _SigAction()
    return _library().sigaction(number, None, ctypes.byref(action)) == 0 and not action.handler


def _start_timer(seconds: float, number: int, undo: contextlib.ExitStack) -> None:
    library, timer = _library(), ctypes.c_void_p()
    event = _SigEvent(signal=number, notify=_SIGEV_SIGNAL)
    if library.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) == 0:
        undo.callback(library.timer_delete, timer)
        # A ``struct itimerspec``: no interval, and then the delay, where zero would disarm it.
        delay = divmod(max(int(min(seconds, _LONGEST) * 1e9), 1), 10**9)
        library.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, *delay), None)
