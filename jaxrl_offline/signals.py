"""Put off Ctrl-C and SIGTERM until a checkpoint is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect a stop signal in the yielded list, and deliver it on leaving. A further Ctrl-C acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = {number: handler for number, handler in previous.items() if handler not in (signal.SIG_IGN, None)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def remember(number: int, frame: object) -> None:
        received.append(number)
        # Schedulers and wrappers often send SIGTERM twice, so only a person's Ctrl-C may skip the checkpoint.
        if signal.SIGINT in previous:
            signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in previous:
        signal.signal(number, remember)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
