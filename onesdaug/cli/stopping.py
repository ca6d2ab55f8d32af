"""Ending a command that runs until it is told to stop."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop(stop: Callable[[], None] | None) -> Iterator[Callable[[], None]]:
    """Have SIGTERM, Ctrl-C and a closed terminal call `stop`. Yield a way to wait for one."""
    received = list[int]()

    def handle(number: int, frame: object) -> None:
        received.append(number)  # A handler must take no lock, so this is no `threading.Event`.
        if stop:
            stop()

    def wait() -> None:
        while not received:
            time.sleep(0.1)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield wait
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
