"""Exceptions that are reported as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Invalid settings, data or model. The message states the cause and the fix."""


class TrainingError(Exception):
    """A correctly configured run cannot continue."""


class ConnectionLostError(TrainingError):
    """Another rank has failed. The error on that rank has the cause."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the process. The argument is the signal number."""


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    matches = get_close_matches(name, list(candidates), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated, or else its type name."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
