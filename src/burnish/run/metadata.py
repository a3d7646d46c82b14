"""Write a model's configuration, generation settings and tokenizer."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from burnish.data.pretrained import find_pretrained_file
from burnish.data.vocabulary import Vocabulary
from burnish.recipe import Recipe

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def write_model_metadata(
    directory: Path, model: Any, vocabulary: Vocabulary, recipe: Recipe
) -> None:
    directory.mkdir(parents=True)
    config, tokenizer = copy.deepcopy(model.config), copy.deepcopy(vocabulary.tokenizer)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model._auto_class:
        custom_object_save(model, directory, config=config)
    config.save_pretrained(directory)
    # `save_pretrained` rejects certain generation settings that transformers loads.
    model.generation_config.to_json_file(directory / "generation_config.json")
    if vocabulary.stop_ids[0] in vocabulary.new_token_ids:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(vocabulary.stop_ids[0])
    if recipe.context:
        tokenizer.model_max_length = recipe.context
    tokenizer.save_pretrained(directory)
    if hasattr(config, "vision_config"):
        for name in _PROCESSOR_FILES:
            if path := find_pretrained_file(recipe.model, recipe.revision, name):
                shutil.copyfile(path, directory / name)
    # transformers saves only tokenizer.json, but llama.cpp's converter reads SentencePiece's file.
    tokenizer_name = recipe.tokenizer or recipe.model
    revision = recipe.revision if tokenizer_name == recipe.model else None
    if path := find_pretrained_file(tokenizer_name, revision, "tokenizer.model"):
        shutil.copyfile(path, directory / "tokenizer.model")
        # With that file, the converter takes all other tokens from added_tokens.json.
        path = find_pretrained_file(tokenizer_name, revision, "added_tokens.json")
        added_tokens = json.loads(path.read_bytes()) if path else {}
        added_tokens |= {
            tokenizer.convert_ids_to_tokens(token_id): token_id
            for token_id in vocabulary.new_token_ids
        }
        if added_tokens:
            (directory / "added_tokens.json").write_text(json.dumps(added_tokens))
