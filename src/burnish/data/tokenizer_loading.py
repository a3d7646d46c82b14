"""Load a tokenizer as its publisher configured it, overriding transformers' defaults."""

import json
from typing import Any

import transformers

from burnish.data.pretrained import find_pretrained_file, load_pretrained
from burnish.recipe import DEFAULTS_VERSION
from burnish.utils.errors import UserError
from burnish.utils.text import read_text


def load_tokenizer(
    name: str,
    trust_remote_code: bool,
    revision: str | None = None,
    defaults_version: int = DEFAULTS_VERSION,
) -> Any:
    def load_auto_tokenizer(**options: Any) -> Any:
        # With mistral-common installed, Mistral's models get a class without Jinja or offsets.
        options |= {"revision": revision, "mistral_format": False}
        return load_pretrained(
            transformers.AutoTokenizer, name, trust_remote_code, "tokenizer", **options
        )

    tokenizer = load_auto_tokenizer()
    if defaults_version == 1:
        return tokenizer
    # transformers sets this to False where tokenizer.json splits text unlike Mistral's tokenizer.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if getattr(backend, "fix_mistral_regex", None) is False:
        tokenizer = load_auto_tokenizer(fix_mistral_regex=True)
    if not tokenizer.chat_template:
        tokenizer.chat_template = _read_processor_template(name, revision)
    return tokenizer


def _read_processor_template(name: str, revision: str | None) -> str | None:
    """transformers reads chat_template.json only for processors."""
    if not (path := find_pretrained_file(name, revision, "chat_template.json")):
        return None
    try:
        return json.loads(read_text(path))["chat_template"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f'{path} is not a JSON object with the key "chat_template".') from None
