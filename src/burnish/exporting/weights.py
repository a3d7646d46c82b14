"""Read a checkpoint's weights, with any adapter merged in, a few tensors at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from burnish.data.pretrained import load_pretrained
from burnish.kernels.memory import evict_pages
from burnish.model.adapters import compute_merged_weight
from burnish.model.config import create_meta_model, get_stored_quantization, read_config
from burnish.model.embeddings import VocabularyInfo
from burnish.model.expert_weights import (
    EXPERT_WEIGHT_NAMES,
    compute_merged_experts,
    get_base_module,
    is_fused_experts,
)
from burnish.model.linear_layers import quantize_layer, read_weight, transpose_if_conv1d
from burnish.model.load import copy_leading_elements, load_model, untie_output_head
from burnish.model.published_names import restore_prefixes
from burnish.recipe import ModelOptions
from burnish.run.checkpoint import Checkpoint
from burnish.run.digests import find_base_model
from burnish.utils.errors import UserError


class CheckpointWeights:
    def __init__(
        self, checkpoint: Checkpoint, trust_remote_code: bool, uses_unquantized_base: bool = False
    ) -> None:
        """With `uses_unquantized_base`, merge into the base weights from before `quantize`."""
        state = checkpoint.state
        base = state["base"] if checkpoint.recipe.method == "full" else find_base_model(checkpoint)
        overrides = {"model": base, "trust_remote_code": trust_remote_code}
        self.checkpoint, self.recipe = checkpoint, checkpoint.recipe.model_copy(update=overrides)
        self.config = load_pretrained(
            transformers.AutoConfig, str(checkpoint.metadata_directory), trust_remote_code, "model"
        )
        self.meta_model = create_meta_model(self.config)
        self.loaded_model = None
        self.uses_unquantized_base = uses_unquantized_base
        if not state["tied"]:
            untie_output_head(self.meta_model)
        tensors = self.meta_model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        # Tied weights are stored once.
        self.stored_names = {name: first_names[id(tensor)] for name, tensor in tensors.items()}
        self.meta_tensors: dict[str, Tensor] = {
            name: tensors[name] for name in self.stored_names.values()
        }
        if self.recipe.method == "full":
            restore_prefixes(self.meta_model, state.get("removed_prefixes", []))
            return
        options = ModelOptions.from_recipe(self.recipe, adapter=None)  # The checkpoint has it all.
        config = read_config(options)
        if uses_unquantized_base and get_stored_quantization(config) != "none":
            raise UserError(f"{state['base']} is stored quantized, so it has no original weights.")
        with torch.random.fork_rng([]):
            self.loaded_model = load_model(
                options, config, VocabularyInfo.from_json(state["tokens"])
            )
        restore_prefixes(self.meta_model, self.loaded_model.removed_prefixes)
        parameters = self.loaded_model.model.named_parameters()
        checkpoint.read_tensors(
            {
                f"model.{name}": parameter.data
                for name, parameter in parameters
                if parameter.requires_grad
            }
        )

    @torch.no_grad()
    def read_weights(self, names: Sequence[str], dtype: torch.dtype) -> dict[str, Tensor]:
        weights = {}
        for name in names:
            meta_tensor = self.meta_tensors[name]
            is_cast = (
                isinstance(meta_tensor, torch.nn.Parameter) and meta_tensor.is_floating_point()
            )
            weights[name] = torch.empty(
                meta_tensor.shape, dtype=dtype if is_cast else meta_tensor.dtype
            )
            if self.loaded_model:
                weights[name].copy_(self._compute_merged_tensor(name, dtype))
        if not self.loaded_model:
            self.checkpoint.read_tensors(
                {f"model.{name}": tensor for name, tensor in weights.items()}
            )
        return weights

    def _compute_merged_tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        assert self.loaded_model
        module_name, _, tensor_name = name.rpartition(".")
        module: Any = self.loaded_model.model.get_submodule(module_name)
        base = get_base_module(module)
        if is_fused_experts(base) and tensor_name in EXPERT_WEIGHT_NAMES:
            is_quantized = vars(base).get("quantisable") and not self.uses_unquantized_base
            quant_type = self.recipe.quantize if is_quantized else "none"
            return compute_merged_experts(module, tensor_name, quant_type, dtype)
        module = base
        base = getattr(module, "base_layer", module)
        if hasattr(module, "token_adapter"):  # In fp32, which the rows were trained in.
            return getattr(copy.deepcopy(module).float(), tensor_name)
        if tensor_name != "weight" or not hasattr(base, "quantisable"):
            return getattr(base, tensor_name)
        mapped_weight = base.weight
        is_quantized_on_load = self.recipe.quantize != "none" and base.quantisable
        if is_quantized_on_load and not (self.uses_unquantized_base or hasattr(base, "codes")):
            module = copy.deepcopy(module)
            base = getattr(module, "base_layer", module)
            quantize_layer(base, self.recipe.quantize, mapped_weight.device)
        if isinstance(module, BaseTunerLayer):
            weight = compute_merged_weight(module)
        else:
            weight = read_weight(base, torch.float32).clone()
        evict_pages(mapped_weight)
        return transpose_if_conv1d(base, weight)

    def compute_rounding_error(self, dtype: torch.dtype) -> float:
        """Return the error of rounding the weights to `dtype`, as a fraction of the update norm."""
        initial_samples = {
            name: torch.empty(shape)
            for name, shape in self.checkpoint.get_tensor_shapes("before.").items()
        }
        self.checkpoint.read_tensors(initial_samples)
        names = [name.removeprefix("before.") for name in initial_samples]
        trained_samples = torch.cat(
            [
                copy_leading_elements(self.read_weights([name], torch.float32)[name])
                for name in names
            ]
        )
        update_norm = (trained_samples - torch.cat([*initial_samples.values()])).norm()
        if not update_norm:
            return 0.0
        return float((trained_samples.to(dtype).float() - trained_samples).norm() / update_norm)
