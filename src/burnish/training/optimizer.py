"""Clip gradients and update the weights. The fused optimizers need no host-device sync."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from burnish.kernels.portable.quantization import require_bitsandbytes
from burnish.kernels.profiles import get_device_profile
from burnish.model.buffers import split_flat_tensor
from burnish.model.linear_layers import get_decoder_layers
from burnish.parallel.strategy import ParallelStrategy
from burnish.recipe import Recipe

ParameterGroups = list[dict[str, Any]]
BITSANDBYTES_OPTIMIZERS = {
    "adamw8bit": "AdamW8bit",
    "paged_adamw": "PagedAdamW32bit",
    "lion": "Lion32bit",
    "lion8bit": "Lion8bit",
}


def _create_bitsandbytes_optimizer(groups: ParameterGroups, recipe: Recipe) -> Any:
    bitsandbytes = require_bitsandbytes(recipe.optimizer)
    optimizer_class = getattr(bitsandbytes.optim, BITSANDBYTES_OPTIMIZERS[recipe.optimizer])
    return optimizer_class(groups, betas=recipe.betas)


OPTIMIZERS: dict[str, Callable[[ParameterGroups, Recipe], Any]] = {
    "adamw": lambda groups, recipe: torch.optim.AdamW(groups, betas=recipe.betas, fused=True),
    "sgd": lambda groups, recipe: torch.optim.SGD(groups, fused=True),
    # Scaled so that a learning rate gives updates of the same size as in AdamW.
    "muon": lambda groups, recipe: torch.optim.Muon(groups, adjust_lr_fn="match_rms_adamw"),
    **dict.fromkeys(BITSANDBYTES_OPTIMIZERS, _create_bitsandbytes_optimizer),
}


def _group_parameters(
    strategy: ParallelStrategy, optimizer_name: str
) -> dict[str, dict[bool, list[nn.Parameter]]]:
    """Group the trainable parameters by optimizer name, then by whether weight decay applies."""
    layers = get_decoder_layers(strategy.runner.model)
    modules = [module for layer in layers for module in layer.modules()]
    layer_parameters = {
        parameter
        for module in modules
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
    }
    layer_parameters -= {module.weight for module in modules if isinstance(module, nn.Embedding)}
    groups: dict[str, dict[bool, list[nn.Parameter]]] = {}
    for parameter in strategy.trainable_parameters.values():
        name = optimizer_name
        # Muon updates only the decoder layers' matrices. AdamW updates the other parameters.
        if name == "muon" and not (parameter.ndim == 2 and parameter in layer_parameters):
            name = "adamw"
        groups.setdefault(name, {}).setdefault(parameter.ndim > 1, []).append(parameter)
    return groups


def _split_flat_state(
    flat_state: dict[str, Any], parameters: list[Tensor]
) -> dict[Any, dict[str, Any]]:
    """Split `flat_state` into a view per parameter, since a checkpoint stores state by name.

    The first parameter gets the step count tensor itself, and the others get copies of it.
    """
    states: dict[Any, dict[str, Any]] = {parameter: {} for parameter in parameters}
    for key, value in flat_state.items():
        if value is None:
            continue
        if value.ndim:
            tensors = split_flat_tensor(value, parameters)
        else:
            tensors = [value, *value.repeat(len(parameters) - 1)]
        for parameter, tensor in zip(parameters, tensors, strict=True):
            states[parameter][key] = tensor
    return states


class Optimizer:
    def __init__(self, strategy: ParallelStrategy, recipe: Recipe) -> None:
        self.strategy, self.max_grad_norm = strategy, recipe.clip
        is_fused, buffers = recipe.optimizer in ("adamw", "sgd"), strategy.runner.buffers
        # AdamW and SGD are elementwise, so they can update all adapters as one flat tensor.
        self.flat_parameter = buffers.values if buffers and is_fused else None
        if self.flat_parameter is None:
            groups = _group_parameters(strategy, recipe.optimizer)
        else:
            groups = {recipe.optimizer: {True: [self.flat_parameter]}}
        self.optimizers = []
        for name, parameters_by_decay in groups.items():
            parameter_groups = [
                {"params": parameters, "weight_decay": recipe.weight_decay if has_decay else 0.0}
                for has_decay, parameters in parameters_by_decay.items()
            ]
            self.optimizers.append(OPTIMIZERS[name](parameter_groups, recipe))
        profile = get_device_profile(strategy.runner.device)
        self.needs_host_sync = not (is_fused and profile.has_fused_gradient_scaling)

    def apply_update(self, lr: float, loss: Tensor, loss_scale: float) -> Tensor:
        """Clip and apply the gradients, if they and `loss` are finite. Returns their norm."""
        local_norm = nn.utils.get_total_norm(self.strategy.get_gradient_chunks()).to(loss.device)
        norm = self.strategy.dist_context.all_reduce_sum(local_norm.square()).sqrt() / loss_scale
        if self.max_grad_norm:
            clip_divisor = (norm / self.max_grad_norm).clamp(min=1)
        else:
            clip_divisor = norm.new_ones(())
        divisor = loss_scale * clip_divisor
        is_nonfinite = ~(norm + loss).isfinite()
        if not self.needs_host_sync:
            for optimizer in self.optimizers:
                # The fused kernels read these attributes, as under `torch.amp.GradScaler`.
                optimizer.grad_scale, optimizer.found_inf = divisor, is_nonfinite.float()
            self._step_optimizers(lr)
        elif self.optimizers and not is_nonfinite:
            parameters = self.strategy.trainable_parameters.values()
            gradients: list[Any] = [parameter.grad for parameter in parameters]
            torch._foreach_div_(gradients, divisor)
            self._step_optimizers(lr)
        self.strategy.zero_gradients()
        return norm

    def _step_optimizers(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            # A paged optimizer warns on a CPU, where paging is unavailable.
            with warnings.catch_warnings(action="ignore"):
                optimizer.step()

    def _get_states_by_name(self) -> dict[str, dict[str, Any]]:
        names = {parameter: name for name, parameter in self.strategy.trainable_parameters.items()}
        states = {
            parameter: state
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
        }
        if flat_state := states.pop(self.flat_parameter, None):
            assert self.strategy.runner.buffers
            states = _split_flat_state(flat_state, self.strategy.runner.buffers.parameters)
        return {names[parameter]: state for parameter, state in states.items()}

    def get_state(self) -> dict[str, Tensor]:
        """Return tensors that share the state's memory, without the constant quantization maps."""
        return {
            f"{name}.{key}": self.strategy.get_global_tensor(name, torch.as_tensor(value))
            for name, state in self._get_states_by_name().items()
            for key, value in state.items()
            if value is not None and not key.startswith("qmap")
        }

    def restore_state(self, load_tensors: Callable[[dict[str, Tensor]], None]) -> None:
        """`load_tensors` overwrites the tensors from `get_state` in place."""
        self._step_optimizers(0.0)  # Allocates the state, and changes no weight.
        tensors = self.get_state()
        load_tensors(tensors)
        for name, state in self._get_states_by_name().items():
            if isinstance(state.get("step"), int):
                state["step"] = int(tensors[f"{name}.step"])
