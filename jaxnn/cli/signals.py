"""Turning SIGTERM into KeyboardInterrupt, so that temporary files are removed on termination."""

import signal
import sys
import threading

RETRY_DELAY_SECONDS = 0.05


def raise_on_termination() -> None:
    """Raise KeyboardInterrupt for SIGTERM, and raise it again if garbage collection discards it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _handle_unraisable


def _handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """Python discards exceptions in garbage collector callbacks, and JAX registers one."""
    if unraisable.exc_type is KeyboardInterrupt:
        timer = threading.Timer(RETRY_DELAY_SECONDS, signal.raise_signal, [signal.SIGTERM])
        timer.daemon = True  # A command that finishes first must not be interrupted at exit.
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)
