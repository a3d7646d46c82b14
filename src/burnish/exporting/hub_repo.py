"""A hub repo's files, and the manifest that records which run uploaded them."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_session
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from burnish.recipe import ExportSettings
from burnish.utils.errors import UserError

MANIFEST_NAME = "burnish.json"
_MODEL_FILE_PATTERN = re.compile(
    r"(adapter_)?config\.json|[^/]*\.(safetensors|bin|pth?|h5|msgpack)(\.index\.json)?"
)


@dataclass(frozen=True)
class Uploader:
    run_id: str | None  # None for a run that has not begun.
    weight_files: tuple[Path, ...] = ()  # To recognize uploads of up to 0.3.0 (no manifest).


def is_model_file(name: str) -> bool:
    return bool(_MODEL_FILE_PATTERN.fullmatch(name))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class HubRepo:
    def __init__(self, api: HfApi, settings: ExportSettings, uploader: Uploader) -> None:
        """Create the repo if needed, and check write access."""
        self.api, self.uploader, self.settings = api, uploader, settings
        self.name = api.create_repo(
            str(settings.push), private=not settings.public, exist_ok=True
        ).repo_id
        api.auth_check(self.name, write=True)
        self.files = {
            entry.path: entry
            for entry in api.list_repo_tree(self.name)
            if isinstance(entry, RepoFile)
        }
        self.card = self._read_text("README.md")
        # "files" has each model file's run and SHA-256. "intermediate" has the SHA-256 of each
        # file that was uploaded during training.
        self.manifest: dict[str, Any] = {"files": {}, "intermediate": []}
        with suppress(ValueError, TypeError):  # A missing or invalid manifest is ignored.
            self.manifest |= json.loads(self._read_text(MANIFEST_NAME))

    def _read_text(self, name: str) -> str:
        if name not in self.files:
            return ""
        url = f"{self.api.endpoint}/{self.name}/resolve/main/{name}"
        response = get_session().get(url, headers=build_hf_headers(), follow_redirects=True)
        hf_raise_for_status(response)
        return response.text

    def require_replaceable(self, names: Collection[str] | None) -> list[str]:
        """Return the repo's files among `names` (by default, the model files).

        Raise `UserError` unless this run uploaded them, in the same form: merged or as an adapter.
        """
        replaced_names = [
            name for name in self.files if (name in names if names else is_model_file(name))
        ]
        if foreign_names := [name for name in replaced_names if not self._is_uploaded_by_run(name)]:
            raise UserError(
                f"{self.name} holds another model: this run did not upload its {foreign_names[0]}. "
                "Push to another repo, or delete that model's files on the hub."
            )
        descriptions = {"config.json": "a full model", "adapter_config.json": "an adapter"}
        uploading = descriptions.pop(
            "config.json" if self.settings.merge else "adapter_config.json"
        )
        for config_name, existing in descriptions.items():
            if config_name in replaced_names:
                raise UserError(
                    f"{self.name} holds {existing}, and this is {uploading}. Push to another repo."
                )
        return replaced_names

    @cached_property
    def _has_run_weights(self) -> bool:
        """Whether the run has a copy of each of the repo's weight files."""
        weights = [
            file.lfs for name, file in self.files.items() if file.lfs and is_model_file(name)
        ]
        sizes = {weight.size for weight in weights}
        hashes = {
            _hash_file(path) for path in self.uploader.weight_files if path.stat().st_size in sizes
        }
        return bool(weights) and all(weight.sha256 in hashes for weight in weights)

    def _is_uploaded_by_run(self, name: str) -> bool:
        if MANIFEST_NAME not in self.files:
            return self._has_run_weights and is_model_file(name)
        record, lfs = self.manifest["files"].get(name), self.files[name].lfs
        if not record or record["run"] != self.uploader.run_id:
            return False
        return lfs is None or lfs.sha256 == record["sha256"]
