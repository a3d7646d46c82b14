"""The gated delta net on a packed batch equals Hugging Face's module on each sequence alone."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

from burnish.kernels.cuda import config as kernel_config
from burnish.kernels.portable.delta_net import recurrence
from burnish.kernels.portable.delta_net.recurrence import CPU_CHUNK_SIZE, plan_recurrence
from burnish.model.layers.base import ActivationSettings, MixerInputs
from burnish.model.layers.gated_delta_net import GatedDeltaNetSpec
from burnish.model.placement import Placement

FAMILIES = {
    "qwen3_5": (qwen3_5.Qwen3_5TextConfig, qwen3_5.Qwen3_5GatedDeltaNet),
    "qwen3_next": (qwen3_next.Qwen3NextConfig, qwen3_next.Qwen3NextGatedDeltaNet),
}
HIDDEN_SIZE = 16
BOUNDARY_LENGTHS = [CPU_CHUNK_SIZE + offset for offset in (-1, 0, 1, 2)]
LENGTHS = [*BOUNDARY_LENGTHS, 1, 2, 3 * CPU_CHUNK_SIZE + 5, 3, 1, 1, 1]


def create_module(family="qwen3_5", group_size=2, kernel_size=4, rates=(0.003, 2), dims=(8, 12)):
    """The heads' decay rates span `rates`."""
    torch.manual_seed(0)
    config_class, module_class = FAMILIES[family]
    config = config_class(
        hidden_size=HIDDEN_SIZE,
        linear_num_key_heads=2,
        linear_num_value_heads=2 * group_size,
        linear_key_head_dim=dims[0],
        linear_value_head_dim=dims[1],
        linear_conv_kernel_dim=kernel_size,
    )
    module = module_class(config, 0)
    with torch.no_grad():
        module.A_log.copy_(torch.linspace(*np.log(rates), 2 * group_size))
        module.dt_bias.normal_()
        module.norm.weight.normal_(1, 0.3)
    return module


def run_mixer(module, hidden, lengths, output_indices=None):
    recurrence = plan_recurrence(np.cumsum(lengths).repeat(lengths), hidden.device)
    mixer = GatedDeltaNetSpec(module).build(Placement(hidden.dtype, hidden.device), None)
    return mixer.forward(hidden, MixerInputs(None, None, output_indices, recurrence))


def compute_results(module, hidden, output):
    """`output`, and the gradients of a fixed random projection of it."""
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    (output * direction).sum().backward()
    gradients = {name: x.grad for name, x in module.named_parameters() if x.requires_grad}
    return {"output": output.detach(), "hidden": hidden.grad, **gradients}


def assert_equals_reference(module, lengths, dtype=torch.float32, tolerance=1e-4, indices=None):
    reference = copy.deepcopy(module).float()
    hidden = torch.randn(sum(lengths), HIDDEN_SIZE).to(dtype)
    reference_hidden = hidden.float().clone().requires_grad_()
    output = torch.cat([reference(x[None])[0] for x in reference_hidden.split(lengths)])
    output = output if indices is None else output[indices]
    expected = compute_results(reference, reference_hidden, output)
    output = run_mixer(module, hidden.requires_grad_(), lengths, indices)
    assert output.dtype == dtype
    for name, actual in compute_results(module, hidden, output).items():
        error = (actual - expected[name]).norm()
        assert error <= tolerance * expected[name].norm() + 1e-5, name


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_output_and_gradients_equal_reference(family, group_size):
    assert_equals_reference(create_module(family, group_size), LENGTHS)


@given(
    family=st.sampled_from(list(FAMILIES)),
    group_size=st.integers(1, 2),
    kernel_size=st.integers(1, 5),
    chunk_size=st.sampled_from([2, 5, 16]),
    lengths=st.lists(st.just(1) | st.integers(2, 35), min_size=1, max_size=6),
)
def test_any_packing_equals_reference(family, group_size, kernel_size, chunk_size, lengths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "CPU_CHUNK_SIZE", chunk_size)
        module = create_module(family, group_size, kernel_size)
        assert_equals_reference(module, lengths, tolerance=3e-4)


def test_strong_decay_equals_reference():
    assert_equals_reference(create_module(rates=(0.1, 300)), LENGTHS, tolerance=2e-3)


def test_repeated_tokens_equal_reference():
    """Equal keys, with `beta` close to 1 and no decay, are the worst case of the solver."""
    module = create_module(rates=(1e-6, 1e-5))
    hidden = torch.randn(1, HIDDEN_SIZE).repeat(150, 1)
    module.in_proj_b.weight.data[:] = hidden[0]
    expected = module(hidden[None])[0]
    torch.testing.assert_close(run_mixer(module, hidden, [150]), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
def test_16_bit_results_are_close_to_fp32(dtype, tolerance, is_frozen):
    module = create_module(rates=(0.003, 50), dims=(32, 32))
    if is_frozen:
        module.to(dtype).requires_grad_(False)
    assert_equals_reference(module, LENGTHS, dtype, tolerance)


def test_output_indices_select_rows():
    assert_equals_reference(create_module(), [70, 9], indices=torch.tensor([3, 3, 68, 75]))


def test_padding_tokens_share_one_chunk():
    lengths = [10] + [1] * 31
    plan = plan_recurrence(np.cumsum(lengths).repeat(lengths), torch.device("cpu"))
    assert [len(chunks) for chunks in plan.args[0]] == [1, 1]


def test_shared_prefix_is_rejected():
    with pytest.raises(ValueError, match="shared prefix"):
        plan_recurrence(np.array([4, 4, 3, 4]), torch.device("cpu"))


def test_no_value_is_read_on_the_host():
    hidden = torch.empty(302, HIDDEN_SIZE, device="meta", requires_grad=True)
    run_mixer(create_module().to("meta"), hidden, [300, 1, 1]).sum().backward()
    assert hidden.grad.shape == hidden.shape


@pytest.mark.parametrize("uses_lora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activation_estimate_is_close_to_saved_bytes(dtype, uses_lora):
    module, saved_bytes = create_module(dims=(64, 64)), {}
    if uses_lora:
        targets = [name for name, _ in module.named_children() if "proj" in name]
        inject_adapter_in_model(LoraConfig(r=2, target_modules=targets), module)

    def record_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    hidden = torch.randn(300, HIDDEN_SIZE, dtype=dtype, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        run_mixer(module, hidden, [200, 100])
    settings = ActivationSettings(dtype.itemsize, False, False, not uses_lora, False, 0)
    estimate = GatedDeltaNetSpec(module).estimate_activation_bytes(settings)
    assert 300 * estimate == pytest.approx(sum(saved_bytes.values()), rel=0.1)


@pytest.mark.parametrize(
    ("device", "dtype", "is_installed", "is_offered"),
    [
        ("cuda", torch.bfloat16, True, True),
        ("cuda", torch.bfloat16, False, False),
        ("cuda", torch.float32, True, False),
        ("cpu", torch.float16, True, False),
    ],
)
def test_fla_needs_cuda_and_16_bits(monkeypatch, device, dtype, is_installed, is_offered):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if device == "cpu" else "0")
    monkeypatch.setattr(kernel_config, "find_spec", lambda name: is_installed)
    names = kernel_config.get_device_kernels(dtype, torch.device(device))
    assert ("delta_rule" in names) == is_offered
