"""A pool of forked workers that raises an error in the caller when a worker exits.

`ProcessPoolExecutor` shares one pipe among its workers, and blocks forever if one is killed while
it writes a result. Here each worker has a separate pipe, which closes when the worker exits.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from burnish.utils.errors import TrainingError
from burnish.utils.signals import describe_exit_code


class ProcessPool:
    def __init__(self, function: Callable[..., Any], worker_count: int) -> None:
        """Forks immediately. The workers inherit `function`, so it need not be picklable."""
        context = multiprocessing.get_context("fork")
        self._processes = []
        self._idle_workers: SimpleQueue[tuple[Any, Connection]] = SimpleQueue()
        for _ in range(worker_count):
            connection, worker_connection = context.Pipe()
            arguments = function, worker_connection, os.getpid()
            process = context.Process(target=_serve_calls, args=arguments, daemon=True)
            # Python warns of other threads, whose state the workers never use.
            with warnings.catch_warnings(category=DeprecationWarning, action="ignore"):
                process.start()
            worker_connection.close()
            self._processes.append(process)
            self._idle_workers.put((process, connection))
        self._threads = ThreadPoolExecutor(worker_count)

    def submit(self, *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._call_worker, arguments)

    def _call_worker(self, arguments: tuple[Any, ...]) -> Any:
        process, connection = self._idle_workers.get()
        try:
            connection.send(arguments)
            result = connection.recv()
        except (EOFError, OSError):
            process.join(1)
            raise TrainingError(
                f"A data preparation process {describe_exit_code(process.exitcode)}."
            ) from None
        finally:
            self._idle_workers.put((process, connection))
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.join()


def _serve_calls(function: Callable[..., Any], connection: Connection, parent_pid: int) -> None:
    # Otherwise each full collection would traverse the parent's objects, and so copy their pages.
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # So that `function` may start processes.

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    while True:
        arguments = connection.recv()
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
        connection.send(result)
