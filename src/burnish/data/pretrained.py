"""Call `from_pretrained`, and translate its failures into `UserError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from transformers.utils import cached_file, logging

from burnish.utils.errors import UserError, summarize_error

# A download by commit opens its connection with this timeout, and the HTTP client overflows above
# 2**31 ms. Users of slow proxies set such values to disable the timeout.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)


def load_pretrained(
    hf_class: Any, name: str, trust_remote_code: bool, description: str, **options: Any
) -> Any:
    """Call `hf_class.from_pretrained`. `description` precedes `name` in error messages."""
    if not Path(name).is_dir() and (
        Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1
    ):
        raise UserError(f"Cannot load the {description} {name}: there is no such directory.")
    try:
        return hf_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # transformers and huggingface_hub raise many exception types.
        if "trust_remote_code" in str(error):
            cause = "it needs custom code. If you trust that code, set trust_remote_code."
        elif isinstance(error.__cause__, GatedRepoError):
            cause = "it is gated. Accept its terms on the hub, then run `hf auth login`."
        elif isinstance(error.__cause__, RevisionNotFoundError):
            cause = f"the hub has no revision {options['revision']!r} of it."
        elif description != "weights of" and not Path(name).is_dir() and isinstance(error, OSError):
            cause = (
                "it is not a directory, and cannot be loaded from the hub. Check the name and the "
                "connection; for a private model, run `hf auth login`."
            )
        elif (
            description == "model"
            and Path(name).is_dir()
            and not Path(name, "config.json").exists()
        ):
            cause = "the directory has no config.json."
        elif "backend tokenizer" in str(error):
            cause = "it has no tokenizer.json. Set tokenizer to a model that has one."
        else:
            cause = summarize_error(error)
        raise UserError(f"Cannot load the {description} {name}: {cause}") from None


def find_pretrained_file(name: str, revision: str | None, filename: str) -> Path | None:
    """Return the local path of `filename` in a model directory or hub model, or None if absent."""
    path = cached_file(
        name,
        filename,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def find_hub_adapter(name: str, revision: str | None) -> Path | None:
    """Download the Hub repo `name` and return its directory, if it holds only an adapter."""
    try:
        if find_pretrained_file(name, revision, "config.json"):
            return None
        if not (path := find_pretrained_file(name, revision, "adapter_config.json")):
            return None
    except (OSError, ValueError):  # `load_pretrained` explains why the repo cannot be read.
        return None
    patterns = ["*.json", "*.jinja", "adapter_model.*", "tokenizer.model", "merges.txt"]
    return Path(snapshot_download(name, revision=path.parent.name, allow_patterns=patterns))


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide the warnings and progress bars of transformers. Downloads keep their progress bars.

    The warnings concern training code that Burnish does not use.
    """
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)
