"""Upload checkpoints while training continues."""

import os
import sys
from pathlib import Path

from burnish.recipe.commands import ExportOptions
from burnish.utils import files, terminal
from burnish.utils.errors import TrainingError, UserError
from burnish.utils.subprocesses import FunctionProcess


class BackgroundUploader:
    """Exports and uploads checkpoints in a subprocess, one at a time."""

    def __init__(self, temporary_directory: Path, trust_remote_code: bool) -> None:
        self.temporary_directory = temporary_directory.resolve()
        self.trust_remote_code = trust_remote_code
        self.process: FunctionProcess | None = None
        self.active_checkpoint: Path | None = None

    def upload_if_idle(self, checkpoint: Path, repo: str) -> None:
        self.poll()
        if self.process:
            return
        self.temporary_directory.mkdir(exist_ok=True)
        environment = {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.temporary_directory),
        }
        self.active_checkpoint = checkpoint
        self.process = FunctionProcess(
            _upload_checkpoint,
            str(checkpoint),
            repo,
            str(self.trust_remote_code),
            environment=os.environ | environment,
        )

    def poll(self) -> None:
        """If the upload has ended, release its subprocess, and warn if it failed."""
        if not self.process or (exit_code := self.process.poll()) is None:
            return
        last_line = self.process.collect_last_line()
        if exit_code:
            terminal.print_warning(
                f"Could not upload {self.active_checkpoint}, and training continues: {last_line}"
            )
        self.process = self.active_checkpoint = None

    def close(self) -> None:
        """Cancel any upload in progress, since the final model supersedes it."""
        self.poll()
        if self.process:
            self.process.terminate()
        files.remove_path(self.temporary_directory)


def _upload_checkpoint(checkpoint: str, repo: str, trust_remote_code: str) -> None:
    from burnish.data.pretrained import silence_transformers
    from burnish.exporting.command import run_export

    options = ExportOptions(push=repo, trust_remote_code=trust_remote_code == "True")
    try:
        with silence_transformers():
            run_export(checkpoint, options, is_intermediate=True)
    except (UserError, TrainingError) as error:
        sys.exit(str(error))
