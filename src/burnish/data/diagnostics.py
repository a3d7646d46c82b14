"""Collect the problems found in rows, and format them as messages."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from burnish.data.readers.row import RowLocation

_MAX_LOCATION_COUNT = 10  # Locations listed for each problem.
_MAX_REPORTED_PROBLEM_COUNT = 8


@dataclass(frozen=True)
class RowProblem:
    """Problems with the same `message` and `is_fatal` are equal, and are counted together."""

    message: str
    is_fatal: bool = False
    max_length: int = field(default=0, compare=False)  # Replaces `{max_length}` in `message`.
    lost_token_count: int = field(default=0, compare=False)


class RowError(Exception):
    """A row cannot be encoded. The message gives the cause, without quoting the row's text."""


class SkippedRowError(RowError):
    """A row is valid, but has nothing to train on. It is counted, and does not stop the run."""


def describe_row_error(error: RowError) -> RowProblem:
    if isinstance(error, SkippedRowError):
        return RowProblem(f"{error}; skipped.")
    return RowProblem(str(error), is_fatal=True)


@dataclass
class _ProblemSummary:
    row_count: int = 0
    max_length: int = 0
    lost_token_count: int = 0
    locations: list[RowLocation] = field(default_factory=list)


class ProblemLog:
    def __init__(self) -> None:
        self._summaries: dict[RowProblem, _ProblemSummary] = {}

    def add(self, problem: RowProblem, location: RowLocation) -> None:
        if len(self._summaries) > 1000 and problem not in self._summaries:
            problem = RowProblem("Other problems.", problem.is_fatal)
        summary = self._summaries.setdefault(problem, _ProblemSummary())
        summary.row_count += 1
        summary.max_length = max(summary.max_length, problem.max_length)
        summary.lost_token_count += problem.lost_token_count
        if len(summary.locations) < _MAX_LOCATION_COUNT:
            summary.locations.append(location)

    def format_messages(self, is_fatal: bool) -> Iterator[str]:
        problems = [problem for problem in self._summaries if problem.is_fatal == is_fatal]
        for problem in problems[:_MAX_REPORTED_PROBLEM_COUNT]:
            summary = self._summaries[problem]
            message = problem.message.replace("{max_length}", str(summary.max_length))
            if summary.lost_token_count:
                message += f" {summary.lost_token_count:,} tokens are lost."
            noun = "rows" if summary.row_count > 1 else "row"
            yield f"{summary.row_count:,} {noun} ({_format_locations(summary)}): {message}"
        if omitted_problems := problems[_MAX_REPORTED_PROBLEM_COUNT:]:
            row_count = sum(self._summaries[problem].row_count for problem in omitted_problems)
            yield f"{row_count:,} more rows have problems."


def _format_locations(summary: _ProblemSummary) -> str:
    groups = []
    for (file, unit), locations in groupby(summary.locations, lambda location: location[:2]):
        numbers = [str(location.number) for location in locations]
        noun = f"{unit}s" if len(numbers) > 1 else unit
        groups.append(f"{file}, {noun} {', '.join(numbers)}")
    text = "; ".join(groups)
    if summary.row_count > _MAX_LOCATION_COUNT:
        text += f" and {summary.row_count - _MAX_LOCATION_COUNT:,} more"
    return text
