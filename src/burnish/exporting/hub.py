"""Uploads to the Hugging Face hub."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError

from burnish.exporting.hub_repo import MANIFEST_NAME, HubRepo, Uploader, is_model_file
from burnish.exporting.model_card import is_unedited_card, remove_prompts
from burnish.recipe import ExportSettings
from burnish.run.checkpoint import Checkpoint
from burnish.run.directory import Run
from burnish.utils import terminal
from burnish.utils.errors import TrainingError, UserError, summarize_error
from burnish.utils.run_files import is_run_directory

TIMEOUT_SECONDS = 60  # The longest wait for data from the hub.
RepoContents = Mapping[str, Path | bytes]  # Keyed by the path in the repo.


@contextmanager
def _open_client(timeout_seconds: float) -> Iterator[HfApi]:
    session = get_session()
    previous_timeout, session.timeout = session.timeout, timeout_seconds
    try:
        yield HfApi()
    finally:
        session.timeout = previous_timeout


def get_uploader(run: Run, checkpoint: Checkpoint | None = None) -> Uploader:
    """A directory without a run's ID is identified by its path."""
    state = run.read_state()
    run_id = (checkpoint.state.get("run_id") if checkpoint else None) or state.get("id")
    run_id = run_id or hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:16]
    directories = [run.path]
    for archive in filter(is_run_directory, run.path.glob("previous-*")):
        if Run(archive).read_state().get("id") == state.get("id"):
            directories.append(archive)
    patterns = "model/*.safetensors", "adapter/*.safetensors", "exports/*/*.safetensors"
    weight_files = (
        path
        for directory in directories
        for pattern in patterns
        for path in directory.glob(pattern)
    )
    return Uploader(run_id, tuple(weight_files))


def require_access(
    settings: ExportSettings, uploader: Uploader, names: Collection[str] | None = None
) -> None:
    """Create the repo and check access. An unreachable hub only warns, since it may recover."""
    try:
        with _open_client(TIMEOUT_SECONDS / 4) as api:
            HubRepo(api, settings, uploader).require_replaceable(names)
    except UserError:
        raise
    except HFValidationError as error:
        raise UserError(f"push should look like USER/NAME: {summarize_error(error)}") from None
    except Exception as error:  # The hub client and its transport raise many exception types.
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (400, 401, 402, 403, 404) or isinstance(error, LocalTokenNotFoundError):
            raise UserError(
                f"Cannot write to the hub repo {settings.push}. Check its name, and run "
                "`hf auth login` with a token that may write there."
            ) from None
        terminal.print_warning(
            f"Cannot check access to {settings.push} now: {summarize_error(error)}"
        )


def read_public_contents(directory: Path) -> RepoContents:
    """Return an exported model's or adapter's files, without prompts or local paths."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    contents: dict[str, Path | bytes] = {
        path.relative_to(directory).as_posix(): path for path in paths
    }
    contents = {name: path for name, path in contents.items() if not name.startswith(".")}
    if "README.md" in contents:
        card = (directory / "README.md").read_text(encoding="utf-8")
        contents["README.md"] = remove_prompts(card).encode()
    if "adapter_config.json" in contents:
        config = json.loads((directory / "adapter_config.json").read_bytes())
        if (base := PureWindowsPath(config["base_model_name_or_path"])).root:  # Either separator.
            config["base_model_name_or_path"] = base.name
            contents["adapter_config.json"] = json.dumps(config, indent=2).encode()
    return contents


def upload_contents(
    contents: RepoContents,
    settings: ExportSettings,
    uploader: Uploader,
    message: str,
    is_intermediate: bool = False,
) -> None:
    """Upload `contents` in one commit, and permanently delete superseded intermediate weights."""
    try:
        with _open_client(TIMEOUT_SECONDS) as api:
            repo = HubRepo(api, settings, uploader)
            superseded_hashes = _commit_contents(repo, contents, message, is_intermediate)
            terminal.print_message(f"Uploaded to {settings.push}")
            _delete_stored_files(repo, superseded_hashes)
    except Exception as error:
        cause = getattr(error, "server_message", None) or summarize_error(error)
        raise TrainingError(f"The upload to {settings.push} failed: {cause}") from None


def _commit_contents(
    repo: HubRepo, contents: RepoContents, message: str, is_intermediate: bool
) -> set[str]:
    """Return the hashes of the intermediate files that are no longer in use."""
    is_gguf = any(name.endswith(".gguf") for name in contents)
    replaced_names = repo.require_replaceable(contents.keys() if is_gguf else None)
    has_edited_card = repo.card and not is_unedited_card(repo.card)
    additions = [
        CommitOperationAdd(name, content)
        for name, content in contents.items()
        if not (name == "README.md" and has_edited_card)
    ]
    records = {
        addition.path_in_repo: {
            "run": repo.uploader.run_id,
            "sha256": addition.upload_info.sha256.hex(),
        }
        for addition in additions
        if is_gguf or is_model_file(addition.path_in_repo)
    }
    old_records = repo.manifest["files"]
    retained_records = {
        name: record for name, record in old_records.items() if name not in replaced_names
    }
    retained_hashes = {record["sha256"] for record in retained_records.values()}
    new_hashes = {record["sha256"] for record in records.values()}
    earlier_hashes = set(repo.manifest["intermediate"])
    intermediate_hashes = [
        sha256 for sha256 in repo.manifest["intermediate"] if sha256 not in new_hashes
    ]
    if is_intermediate:
        # A shard that training leaves unchanged may belong to an earlier final upload too.
        final_hashes = {record["sha256"] for record in old_records.values()} - earlier_hashes
        intermediate_hashes += sorted(new_hashes - final_hashes)
    manifest = {"files": retained_records | records, "intermediate": intermediate_hashes[-1000:]}
    operations: list[Any] = [
        *additions,
        CommitOperationAdd(MANIFEST_NAME, json.dumps(manifest, indent=1).encode()),
        # Weights that an earlier upload sharded differently would be loaded instead of these.
        *(CommitOperationDelete(name) for name in replaced_names if name not in contents),
    ]
    repo.api.create_commit(repo.name, operations, commit_message=message)
    return earlier_hashes - new_hashes - retained_hashes


def _delete_stored_files(repo: HubRepo, hashes: set[str]) -> None:
    """A replaced file still counts against the account's storage until it is deleted this way."""
    if not hashes:
        return
    try:
        lfs_files = [file for file in repo.api.list_lfs_files(repo.name) if file.file_oid in hashes]
        repo.api.permanently_delete_lfs_files(repo.name, lfs_files)
    except Exception as error:  # The manifest keeps them listed, so the next upload tries again.
        terminal.print_warning(
            f"Earlier checkpoints still use storage in {repo.name}: {summarize_error(error)}"
        )
