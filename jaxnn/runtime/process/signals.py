"""Deferred delivery of Ctrl-C and SIGTERM, so that work can stop in a consistent state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals(stop_event: threading.Event, include_termination: bool) -> Iterator[None]:
    """Set `stop_event` on the first signal, and deliver that signal when the block exits.

    A second signal is delivered at once. Python's default Ctrl-C handler is always deferred. With
    `include_termination`, so are SIGTERM and custom handlers, and the process exits after them.
    Outside the main thread, which receives no signals, this does nothing.
    """
    received: list[int] = []
    restore_stack = ExitStack()

    def defer_signal(number: int, frame: object) -> None:
        received.append(number)
        stop_event.set()
        restore_stack.close()

    is_main_thread = threading.current_thread() is threading.main_thread()
    for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
        handler = signal.getsignal(number)
        if handler is signal.default_int_handler or (
            include_termination and handler not in (signal.SIG_IGN, None)
        ):
            restore_stack.callback(signal.signal, number, handler)
            signal.signal(number, defer_signal)
    try:
        yield
    finally:
        restore_stack.close()
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # the handler returned, but the work is incomplete
