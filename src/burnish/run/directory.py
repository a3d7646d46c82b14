"""Access to the files of a run directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.recipe import Recipe, load_recipe
from burnish.utils import files
from burnish.utils.errors import UserError
from burnish.utils.run_files import is_run_state

FORMAT_VERSION = 3


def load_stored_recipe(settings: Path | dict[str, Any], state: dict[str, Any]) -> Recipe:
    """`state` is the content of the run.json or checkpoint.json stored with `settings`."""
    return load_recipe(settings).model_copy(
        update={
            "defaults_version": state.get("defaults_version", 1),
            "frozen_revision": state.get("frozen_revision"),
        }
    )


class DamagedStateError(UserError):
    """A run.json that cannot be parsed."""


@dataclass(frozen=True)
class Run:
    """A run directory."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path | None:
        """The final model, with any adapter merged in."""
        return self.find_path("model")

    @property
    def adapter(self) -> Path | None:
        return self.find_path("adapter")

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoint directories, in ascending order of step."""
        paths = [path for path in self.path.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return sorted(paths, key=lambda path: int(path.name[5:]))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        if not (path := self.find_path("metrics.jsonl")):
            raise UserError(f"{self.path} is not a run directory.")
        # A crash can leave a partial line or null bytes at the end.
        lines = path.read_text().partition("\0")[0].split("\n")
        return [json.loads(line) for line in lines[:-1]]

    @property
    def recipe(self) -> Recipe:
        """The settings that the run trains with, even if its recipe.yaml has been edited since."""
        state = self.read_state()
        return load_stored_recipe(state.get("settings") or self.path / "recipe.yaml", state)

    @property
    def finished(self) -> bool:
        if not self.read_state().get("finished"):
            return False
        return bool(self.model if self.recipe.merge else self.adapter)

    def load(self, **options: Any) -> tuple[Any, Any]:
        """Load the trained model and its tokenizer. `options` are passed to `from_pretrained`."""
        from burnish.model.saved_model import load_saved_model
        from burnish.run.checkpoint import list_intact_checkpoints
        from burnish.run.digests import find_base_model

        if not (directory := self.model or self.adapter):
            raise UserError(f"{self.path} holds no trained model.")
        checkpoints = [] if self.model else list_intact_checkpoints(self)
        base = find_base_model(checkpoints[-1]) if checkpoints else None
        trust_remote_code = options.pop("trust_remote_code", self.recipe.trust_remote_code)
        return load_saved_model(str(directory), trust_remote_code, base, **options)

    def find_path(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).exists() else None

    def read_state(self) -> dict[str, Any]:
        """Parse run.json. The result is empty if it is missing or another program wrote it."""
        path = self.find_path("run.json")
        try:
            state = json.loads(path.read_bytes()) if path else {}
        except (ValueError, IsADirectoryError):
            raise DamagedStateError(
                f"{path} is not valid JSON. If it belongs to a Burnish run, restore it, or train "
                "with --restart."
            ) from None
        if not is_run_state(state):
            return {}
        if state["format"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer Burnish. Upgrade, or change out.")
        return state

    def update_state(self, **state: Any) -> None:
        files.write_text(self.path / "run.json", json.dumps(self.read_state() | state))

    def write_note(self, name: str, content: Any) -> None:
        """Write `content` to notes/`name`.json, for the report."""
        files.write_text(self.path / "notes" / f"{name}.json", json.dumps(content))
