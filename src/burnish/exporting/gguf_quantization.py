"""K-quants, which only llama.cpp's `llama-quantize` can encode."""

import shutil
import subprocess
from pathlib import Path

import torch

from burnish.recipe.commands import K_QUANTS
from burnish.utils.errors import TrainingError, UserError

_PROGRAM = "llama-quantize"
_REPORTED_LINE_COUNT = 3


def require_quantizer(precision: str | None) -> None:
    if precision in K_QUANTS and not shutil.which(_PROGRAM):
        raise UserError(
            f"--precision {precision} needs llama.cpp's {_PROGRAM} on PATH. Install it with: "
            "conda install -c conda-forge llama.cpp. Or use --precision q8_0."
        )


def quantize_file(input_path: Path, output_path: Path, precision: str) -> None:
    # An absolute path cannot be parsed as an option.
    paths = [str(input_path.absolute()), str(output_path.absolute())]
    command = [_PROGRAM, *paths, precision.upper(), str(torch.get_num_threads())]
    try:
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise UserError(f"Cannot run {shutil.which(_PROGRAM)}: {error.strerror}.") from None
    if result.returncode or not output_path.is_file():
        last_lines = "\n".join(result.stdout.strip().splitlines()[-_REPORTED_LINE_COUNT:])
        raise TrainingError(
            f"{_PROGRAM} failed with exit status {result.returncode}. Check the free disk space, "
            f"and that this llama.cpp version supports the model. Its output ends:\n{last_lines}"
        )
