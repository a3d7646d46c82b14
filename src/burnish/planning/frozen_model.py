"""A run's second model: its teacher, or a named reference. It is checked without its weights."""

from dataclasses import dataclass, replace
from typing import Any

from burnish.data.adapter_tokens import read_adapter_token_ids
from burnish.data.dataset import PreparedDataset
from burnish.data.tokenizer_loading import load_tokenizer
from burnish.model.config import get_stored_quantization, read_config
from burnish.model.context_extension import get_context_length
from burnish.model.embeddings import VocabularyInfo
from burnish.recipe import ModelOptions, Recipe
from burnish.run.model_names import resolve_model
from burnish.utils.errors import UserError


@dataclass(frozen=True)
class FrozenModel:
    options: ModelOptions
    config: Any
    vocabulary: VocabularyInfo | None
    is_teacher: bool = False


def find_frozen_model(
    recipe: Recipe, config: Any, dataset: PreparedDataset | None
) -> FrozenModel | None:
    """`config` is that of the trained model."""
    if not (name := recipe.teacher or recipe.reference):
        return None
    role = "teacher" if recipe.teacher else "reference"
    # A reference is unmerged and quantized like the policy, so that their rounding errors cancel.
    resolved = resolve_model(name, recipe.frozen_revision, prefers_merged=role == "teacher")
    quantize: str = recipe.teacher_quantize if recipe.teacher else recipe.quantize
    options = ModelOptions(
        resolved.model,
        resolved.revision,
        resolved.adapter,
        recipe.trust_remote_code,
        compile=recipe.compile,
        device=recipe.device,
    )
    frozen_config = read_config(options)
    if (stored_quantization := get_stored_quantization(frozen_config)) != "none":
        quantize = stored_quantization
    options = replace(options, quantize=resolved.quantize if quantize == "none" else quantize)
    if frozen_config.is_encoder_decoder != config.is_encoder_decoder:
        raise UserError(f"Either model and {role} are both encoder-decoder models, or neither.")
    if not dataset:
        return FrozenModel(options, frozen_config, None, role == "teacher")
    tokenizer = load_tokenizer(
        resolved.tokenizer or resolved.model, recipe.trust_remote_code, resolved.revision
    )
    _require_same_vocabulary(f"The {role} {name}", tokenizer, dataset.vocabulary.tokenizer)
    context_length = get_context_length(frozen_config)
    max_length = max(x["max_length"].max(initial=0) for x in (dataset.index, dataset.eval_index))
    if not dataset.is_fully_read:
        max_length = max(max_length, dataset.max_length or 0)
    if context_length and max_length > context_length:
        raise UserError(
            f"Examples have up to {max_length:,} tokens, but the {role}'s context is "
            f"{context_length:,}. Set max_length to that, and overflow to skip or trim."
        )
    token_ids = read_adapter_token_ids(resolved.adapter) if resolved.adapter else []
    size, eos_id = len(tokenizer), dataset.vocabulary.eos_id
    vocabulary = VocabularyInfo(size, size, None, eos_id, None, [], token_ids, [])
    return FrozenModel(options, frozen_config, vocabulary, role == "teacher")


def _require_same_vocabulary(subject: str, tokenizer: Any, expected_tokenizer: Any) -> None:
    actual, expected = tokenizer.get_vocab(), expected_tokenizer.get_vocab()
    if differences := actual.items() ^ expected.items():
        token, _ = min(differences, key=lambda item: item[::-1])
        raise UserError(
            f"{subject} has another vocabulary than the model: {len(actual):,} tokens against "
            f"{len(expected):,}, and {token!r} has the ID {actual.get(token, 'none')} against "
            f"{expected.get(token, 'none')}. Choose one with the same tokenizer."
        )
