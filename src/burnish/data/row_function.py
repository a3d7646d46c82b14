"""Load the user-defined function that maps a source row to training rows."""

import importlib
import random
import runpy
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from burnish.data.diagnostics import RowError
from burnish.data.readers.row import Row, convert_to_builtins, convert_to_row, is_message
from burnish.utils.errors import UserError, summarize_error

RowFunction = Callable[[Row, int], list[dict[str, Any]]]  # The int is the epoch.
# Each stream has its own prefetch thread, and all of them share the global random generators.
_GENERATOR_LOCK = threading.Lock()


def load_row_function(name: str | None, seed: int) -> RowFunction:
    if name is None:
        return lambda row, _: [row.values]
    module_name, _, function_name = name.rpartition(":")
    is_file = module_name.endswith(".py")
    import_directory = str(Path(module_name).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, import_directory)
    try:
        namespace = (
            runpy.run_path(module_name) if is_file else vars(importlib.import_module(module_name))
        )
    except Exception as error:
        cause = summarize_error(error) if module_name else "write it as FILE.py:NAME"
        raise UserError(f"Cannot load the function {name}: {cause}.") from None
    finally:
        sys.path.remove(import_directory)
    if not callable(function := namespace.get(function_name)):
        raise UserError(f"{module_name} has no function named {function_name!r}.")

    def apply_row_function(row: Row, epoch: int) -> list[dict[str, Any]]:
        values = convert_to_builtins(row.values, row.location)  # A copy, for `function` to mutate.
        try:
            with _GENERATOR_LOCK:
                # Seeded for each row, so that the result does not depend on which worker gets it.
                random.seed(f"{seed} {epoch} {row.read_position[-1]}")
                np.random.seed(random.getrandbits(32))
                result = function(values)
                results = [*result] if isinstance(result, list | tuple | Iterator) else [result]
        except Exception as error:
            raise RowError(
                f"{name} raised {type(error).__name__}: {summarize_error(error)}"
            ) from None
        if results and is_message(results[0]):  # A list of messages is one chat.
            results = [results]
        results = [*map(convert_to_row, results)]
        for result in results:
            if not isinstance(result, dict | None):
                raise RowError(
                    f"{name} returned a {type(result).__name__}, not a dict, text, None or a list "
                    "of those."
                )
        return [
            convert_to_builtins(result, row.location) for result in results if result is not None
        ]

    return apply_row_function
