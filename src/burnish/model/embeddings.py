"""Initialize a model's embeddings for new tokens, and set its stop tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from burnish.data.dataset import PreparedDataset
from burnish.data.sample import get_sequences


@dataclass(frozen=True)
class VocabularyInfo:
    """The vocabulary sizes and special token IDs that a model needs. Stored in checkpoints."""

    size: int
    original_size: int  # The tokenizer's size before any tokens were added.
    bos_id: int | None
    eos_id: int
    pad_id: int | None
    stop_ids: list[int]
    new_token_ids: list[int]
    used_added_ids: list[int]  # The added tokens that the data uses.

    @staticmethod
    def from_dataset(dataset: PreparedDataset) -> "VocabularyInfo":
        vocabulary, tokenizer = dataset.vocabulary, dataset.vocabulary.tokenizer
        references = dataset.get_first_references(256)
        sequences = get_sequences(store[index] for store, index in references)
        sampled_ids = np.concatenate([sequence.token_ids for sequence in sequences])
        used_added_ids = np.intersect1d(sampled_ids, [*tokenizer.added_tokens_decoder])
        return VocabularyInfo(
            size=len(tokenizer),
            original_size=vocabulary.original_size,
            bos_id=tokenizer.bos_token_id,
            eos_id=vocabulary.eos_id,
            pad_id=tokenizer.pad_token_id,
            stop_ids=vocabulary.stop_ids,
            new_token_ids=vocabulary.new_token_ids,
            used_added_ids=used_added_ids.astype(int).tolist(),
        )

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "count": self.size,
            "known": self.original_size,
            "start": self.bos_id,
            "end": self.eos_id,
            "pad": self.pad_id,
            "stops": self.stop_ids,
            "fresh": self.new_token_ids,
            "special": self.used_added_ids,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "VocabularyInfo":
        return VocabularyInfo(
            size=stored["count"],
            original_size=stored["known"],
            bos_id=stored["start"],
            eos_id=stored["end"],
            pad_id=stored["pad"],
            stop_ids=stored["stops"],
            new_token_ids=stored["fresh"],
            used_added_ids=stored["special"],
        )

    def update_config(self, config: Any, min_vocab_size: int | None) -> None:
        """Set the vocabulary size and special token IDs of a model that trains from scratch."""
        text_config = config.get_text_config()
        text_config.vocab_size = max(min_vocab_size or 0, self.size)
        text_config.bos_token_id, text_config.eos_token_id = self.bos_id, self.eos_id
        # A model never trains the embedding of its pad token, which is often the EOS token.
        text_config.pad_token_id = None
        if getattr(text_config, "forced_eos_token_id", None) is not None:
            text_config.forced_eos_token_id = self.eos_id
        if config.is_encoder_decoder:
            pad_id = self.eos_id if self.pad_id is None else self.pad_id
            text_config.pad_token_id = text_config.decoder_start_token_id = pad_id


@torch.no_grad()
def initialize_embeddings(
    model: Any, vocabulary: VocabularyInfo, is_pretrained: bool = True
) -> list[int]:
    """Initialize the rows of new and untrained tokens, and add the stop tokens to the config.

    Returns the IDs of the tokens whose embeddings need training.
    """
    row_count = len(model.get_input_embeddings().weight)
    if vocabulary.new_token_ids and vocabulary.size > row_count:
        model.resize_token_embeddings(vocabulary.size, mean_resizing=False)
    stop_ids = vocabulary.stop_ids
    untrained_ids = []
    if is_pretrained:
        untrained_ids = _find_untrained_ids(model.get_input_embeddings().weight, vocabulary)
        original_size = min(vocabulary.original_size, row_count)
        appended_ids = [
            token_id for token_id in vocabulary.new_token_ids if token_id >= original_size
        ]
        reset_ids = appended_ids + untrained_ids
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if reset_ids:
                layer.weight[reset_ids] = layer.weight[:original_size].mean(0)
            # A new stop token starts as a copy of the EOS token.
            for token_id in {*vocabulary.new_token_ids, *untrained_ids} & {*stop_ids}:
                layer.weight[token_id] = layer.weight[vocabulary.eos_id]
    eos_setting = model.generation_config.eos_token_id
    old_stop_ids = [eos_setting] if isinstance(eos_setting, int) else list(eos_setting or ())
    if not set(stop_ids) <= set(old_stop_ids):
        model.generation_config.eos_token_id = list(dict.fromkeys(stop_ids + old_stop_ids))
        model.config.get_text_config().eos_token_id = stop_ids[0]
    new_stop_ids = {*stop_ids} - {*old_stop_ids, vocabulary.eos_id}
    return sorted({*new_stop_ids, *vocabulary.new_token_ids, *untrained_ids})


def _find_untrained_ids(weight: torch.Tensor, vocabulary: VocabularyInfo) -> list[int]:
    """Return the used added tokens whose rows are near zero, like Llama 3 base's chat tokens."""
    if weight.is_meta:
        return []
    median_norm = weight[:: len(weight) // 256 + 1].float().norm(dim=1).median()
    return [
        token_id
        for token_id in vocabulary.used_added_ids
        if token_id < len(weight)
        and token_id != vocabulary.pad_id
        and weight[token_id].float().norm() < 0.01 * median_norm
    ]
