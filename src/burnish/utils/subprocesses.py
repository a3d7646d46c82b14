"""Run a function in a Python subprocess, with its output captured in a temporary file."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil


class FunctionProcess:
    """A subprocess that imports the module-level `function` and calls it with `arguments`.

    With `stops_on_stdin_close`, its stdin is a pipe that `stop` closes, and it runs in a new
    session, so that Ctrl-C does not reach it. Otherwise its stdin is the null device.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *arguments: str,
        environment: Mapping[str, str],
        stops_on_stdin_close: bool = False,
    ) -> None:
        name = function.__name__
        code = f"import sys; from {function.__module__} import {name}; {name}(*sys.argv[1:])"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, *arguments],
            env=environment,
            stdin=subprocess.PIPE if stops_on_stdin_close else subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=stops_on_stdin_close,
        )

    def poll(self) -> int | None:
        """Return the exit code, or None if the process is still running."""
        return self._process.poll()

    def stop(self, timeout_seconds: float) -> None:
        """Close stdin and wait. After `timeout_seconds`, kill the process and its descendants."""
        try:
            self._process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
            self._process.wait()

    def terminate(self) -> None:
        """Send SIGTERM, wait for the exit, and discard the output."""
        self._process.terminate()
        self._process.wait()
        self._output.close()

    def collect_last_line(self) -> str:
        """Return the last line of the exited process's output, and close its files."""
        with self._process, self._output as output:
            output.seek(0)
            return output.read().decode(errors="replace").strip().rpartition("\n")[2]
