"""Turn termination signals into a request to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


@contextmanager
def defer_termination() -> Iterator[threading.Event]:
    """Yield an event that a signal sets. A second Ctrl-C interrupts at once."""
    stop_requested = threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        if stop_requested.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for member in signal.Signals:
            is_nohup = member.name == "SIGHUP" and signal.getsignal(member) == signal.SIG_IGN
            if member.name in _SIGNAL_NAMES and not is_nohup:
                previous_handlers[member] = signal.signal(member, handle_signal)
    try:
        yield stop_requested
    finally:
        for member, handler in previous_handlers.items():
            signal.signal(member, handler)
