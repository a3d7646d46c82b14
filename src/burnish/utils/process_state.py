"""The process-wide state that a command changes, and that the Python API restores."""

import csv
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """torch's state is preserved where it is changed, since this module must not import torch."""
    environment, field_size_limit = dict(os.environ), csv.field_size_limit()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        csv.field_size_limit(field_size_limit)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
