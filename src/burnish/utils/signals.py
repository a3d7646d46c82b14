"""Requests to stop (Ctrl-C, SIGTERM, a closed stdin), and the signals that end processes."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from burnish.utils.errors import Interrupted


@contextmanager
def catch_stop_signals(on_signal: Callable[[int], object] = lambda _: None) -> Iterator[list[int]]:
    """Yield the list of signals received so far. A second SIGINT raises `Interrupted`."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise Interrupted(signal_number)
        received_signals.append(signal_number)
        on_signal(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[stop_signal] = signal.signal(stop_signal, handle_signal)
    try:
        yield received_signals
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)


def call_on_stdin_close(callback: Callable[[], object]) -> None:
    """Call `callback` in a thread when stdin, a pipe from the parent process, is closed.

    On Windows, a pending read of stdin blocks the loading of libraries such as NumPy's
    (numpy/numpy#24290). So the pipe gets another descriptor, and stdin becomes the null device.
    """
    pipe_descriptor = os.dup(0)
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)

    def wait_for_close() -> None:
        os.read(pipe_descriptor, 1)
        callback()

    threading.Thread(target=wait_for_close, daemon=True).start()


def describe_exit_code(exit_code: int | None) -> str:
    """Return a verb phrase that says how a process failed, for use in an error message."""
    if exit_code is None or exit_code >= 0:
        return f"failed with exit code {exit_code}"
    signal_name = signal.Signals(-exit_code).name
    if signal_name == "SIGKILL":
        return "was ended by SIGKILL, perhaps for lack of memory"
    return f"was ended by {signal_name}"
