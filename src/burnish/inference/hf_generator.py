"""Generate completions in batches with a Hugging Face model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from burnish.data.sample import TokenSequence
from burnish.kernels import device as devices
from burnish.kernels.portable.linear import apply_linear, pack_weight, uses_onednn
from burnish.kernels.profiles import get_device_profile
from burnish.model.context_extension import get_context_length
from burnish.model.linear_layers import get_linear_layers, read_weight, release_weight
from burnish.model.saved_model import load_saved_model
from burnish.recipe import ModelOptions
from burnish.utils import terminal

_MAX_BATCH_TOKENS = 2**14  # Counts prompt tokens, padding and `max_new_tokens` for each prompt.


@dataclass(frozen=True)
class PromptWithReference:
    prompt_ids: list[int]
    reference_ids: list[int]

    @staticmethod
    def from_sequence(sequence: TokenSequence) -> "PromptWithReference":
        """The reference is the last trained span of `sequence`, and the prompt is its prefix."""
        end = int(np.flatnonzero(sequence.loss_mask)[-1]) + 1
        start = int(np.flatnonzero(~sequence.loss_mask[:end])[-1]) + 1
        return PromptWithReference(
            sequence.token_ids[:start].tolist(), sequence.token_ids[start:end].tolist()
        )


@dataclass(frozen=True)
class Completion:
    text: str
    has_stop_token: bool  # False if generation reached the length limit.


class HFGenerator:
    """Decodes greedily by default: the saved model's sampling settings are ignored."""

    def __init__(self, options: ModelOptions) -> None:
        self.device, precision = devices.select_device(options.device), options.precision
        if precision == "auto" and get_device_profile(self.device).generates_in_fp32:
            precision = "fp32"
        elif precision == "auto":
            precision = devices.get_default_precision(self.device)
        dtype = devices.DTYPES[precision]
        model, self.tokenizer = load_saved_model(
            options.model, options.trust_remote_code, dtype=dtype, revision=options.revision
        )
        self.model: Any = model.to(self.device).eval()
        saved_config = self.model.generation_config
        eos_id = saved_config.eos_token_id
        eos_ids = [] if eos_id is None else np.ravel(eos_id).tolist()
        self.stop_ids = list(dict.fromkeys([*eos_ids, self.tokenizer.eos_token_id]))
        self.needs_weight_packing = uses_onednn(dtype, self.device)
        self.is_encoder_decoder = self.model.config.is_encoder_decoder
        self.model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=saved_config.decoder_start_token_id,
            bos_token_id=saved_config.bos_token_id,
        )

    def copy_vocabulary(self, fine_tuned: "HFGenerator") -> None:
        """Use the tokenizer and stop tokens of `fine_tuned`, which was trained from this model."""
        self.tokenizer = fine_tuned.tokenizer
        self.stop_ids = list(dict.fromkeys(fine_tuned.stop_ids + self.stop_ids))
        if len(self.tokenizer) > len(self.model.get_input_embeddings().weight):
            with torch.random.fork_rng([]):
                self.model.resize_token_embeddings(len(self.tokenizer))

    def load_adapter(self, directory: str) -> None:
        with torch.random.fork_rng([]):
            self.model = peft.PeftModel.from_pretrained(self.model, directory).eval()
        self.needs_weight_packing = False  # peft's layers read their base layers' weights.

    def _pack_weights(self) -> None:
        """In fp32 on AMD CPUs, oneDNN's matmuls are twice as fast as the Hugging Face layers'."""
        self.needs_weight_packing = False
        output_head = self.model.get_output_embeddings()
        layer: Any
        for layer in [*get_linear_layers(self.model).values(), output_head]:
            if type(layer) in (nn.Linear, Conv1D):
                weight = pack_weight(read_weight(layer, layer.weight.dtype))
                layer.forward = partial(apply_linear, weight=weight, bias=layer.bias)
                if layer is not output_head:
                    release_weight(layer, weight.dtype)

    def get_max_new_tokens(self, prompt_length: int, requested_count: int) -> int:
        """Limit `requested_count` to the positions that remain in the context."""
        context_length = get_context_length(self.model.config)
        if not context_length:
            return requested_count
        used_positions = 1 if self.is_encoder_decoder else prompt_length
        return min(requested_count, context_length - used_positions)

    def decode_completion(self, token_ids: Sequence[int]) -> Completion:
        end = next((index for index, token in enumerate(token_ids) if token in self.stop_ids), None)
        text = self.tokenizer.decode(token_ids[:end], skip_special_tokens=self.is_encoder_decoder)
        return Completion(text, end is not None)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
    ) -> list[Completion]:
        if self.needs_weight_packing:
            self._pack_weights()
        padded_length = max(map(len, prompts))
        input_ids, attention_mask = torch.zeros((2, len(prompts), padded_length), dtype=torch.long)
        for row_index, prompt_ids in enumerate(prompts):
            # Decoder-only models are padded on the left.
            start = 0 if self.is_encoder_decoder else padded_length - len(prompt_ids)
            span = slice(start, start + len(prompt_ids))
            input_ids[row_index, span] = torch.tensor(prompt_ids)
            attention_mask[row_index, span] = 1
        output_ids = self.model.generate(
            input_ids=input_ids.to(self.device),
            attention_mask=attention_mask.to(self.device),
            max_new_tokens=self.get_max_new_tokens(padded_length, max_new_tokens),
            eos_token_id=self.stop_ids,
            pad_token_id=self.stop_ids[0],
            **options,
        )
        completion_start = 1 if self.is_encoder_decoder else padded_length
        return [self.decode_completion(row) for row in output_ids[:, completion_start:].tolist()]

    def complete_prompts(
        self, prompts: Sequence[PromptWithReference], max_new_tokens: int, progress_label: str
    ) -> list[Completion]:
        """Batch `prompts` by length. A prompt that fills the context gets an empty completion."""
        lengths = [len(prompt.prompt_ids) for prompt in prompts]
        completions = dict.fromkeys(range(len(prompts)), Completion("", False))
        pending_indices = [
            index
            for index in sorted(completions, key=lambda index: -lengths[index])
            if self.get_max_new_tokens(lengths[index], max_new_tokens) > 0
        ]
        with terminal.show_progress(
            terminal.stderr_console, len(prompts) + 1, log_interval_seconds=10
        ) as update_progress:
            while pending_indices:
                padded_length = lengths[pending_indices[0]]
                total_length = padded_length + max_new_tokens
                max_batch_size = 1
                if self.get_max_new_tokens(padded_length, max_new_tokens) == max_new_tokens:
                    max_batch_size = max(_MAX_BATCH_TOKENS // total_length, 1)
                batch_indices = [
                    index
                    for index in pending_indices[:max_batch_size]
                    if lengths[index] + max_new_tokens >= 0.6 * total_length
                ]
                pending_indices = pending_indices[len(batch_indices) :]
                batch = [prompts[index].prompt_ids for index in batch_indices]
                completions |= zip(batch_indices, self.generate(batch, max_new_tokens), strict=True)
                completed_count = len(prompts) - len(pending_indices)
                text = f"{progress_label}: {completed_count:,} of {len(prompts):,} answers"
                update_progress(completed_count, text)
        return [*completions.values()]
