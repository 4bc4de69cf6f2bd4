"""Signals ask for a checkpoint at the end of the step. They never cut into one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass
class Requests:
    save: bool = False
    stop: bool = False

    def note(self, number: int, frame: object) -> None:
        if self.stop and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.save, self.stop = True, self.stop or number != signal.SIGUSR1


@contextmanager
def noting_signals() -> Iterator[Requests]:
    requests = Requests()
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, requests.note) for number in handled}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    """A scheduler signals the loader's workers too, and they must see the step through."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
