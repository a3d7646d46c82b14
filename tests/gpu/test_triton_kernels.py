"""Each GPU kernel matches its portable implementation."""

from functools import partial

import pytest
import torch
from gpu_support import (
    DEVICE,
    DTYPE,
    assert_close_in_norm,
    compute_with_gradients,
    create_prefix_tree,
    needs_gpu,
    needs_triton,
)
from transformers.activations import ACT2FN
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from burnish.data.sample import get_sequences
from burnish.data.shared_prefixes import pack_sequences
from burnish.kernels.backend import plan_weight_copies, select_backend
from burnish.kernels.cuda import config
from burnish.kernels.cuda.flash_attention import FlashAttention
from burnish.kernels.portable import attention, fused
from burnish.kernels.portable.linear import accumulate_matmul
from burnish.kernels.portable.row_padding import has_row_padding
from burnish.kernels.portable.weight_copy import WeightCopy, copy_weights
from burnish.utils.errors import UserError

pytestmark = needs_triton
KERNELS = config.KernelConfig(config.TRITON_KERNELS)
FLASH_KERNELS = config.KernelConfig(frozenset({"flash_attention"}))
ROW_PADDING = 64


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture
def triton_functions():
    return create_backend(KERNELS).functions


def create_backend(kernels, row_padding=ROW_PADDING):
    return select_backend(DEVICE, DTYPE, kernels, fused.FusedFunctions(), row_padding)


def create_packed_batch(*arguments, shares_prefixes):
    """`arguments` are those of `create_prefix_tree`."""
    return pack_sequences(get_sequences(create_prefix_tree(*arguments)), shares_prefixes)


def create_random_tensor(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def create_norm(norm_class, width, is_trained):
    norm = norm_class(width, eps=0.01).to(DEVICE)
    norm.weight.data += 0.3 * torch.randn_like(norm.weight)
    return norm.requires_grad_(is_trained)


def get_trained_parameters(*modules):
    return [module.weight for module in modules if module and module.weight.requires_grad]


def compare_attention(attend, batch, attention_config, head_dim):
    q, k, v = (create_random_tensor(len(batch.token_ids), count, head_dim) for count in (4, 2, 2))
    inputs = q * head_dim**-0.5, k, v
    portable = attention.plan_tiled_attention(
        batch.positions, batch.ends, attention_config, torch.float32, DEVICE
    )
    actual = compute_with_gradients(attend, inputs)
    assert_close_in_norm(actual, compute_with_gradients(portable, [x.float() for x in inputs]))
    return actual, inputs


@pytest.mark.parametrize("shared_memory_kilobytes", [99, 227])
@pytest.mark.parametrize(
    ("seed", "head_dim", "window", "softcap"),
    [(0, 64, None, None), (1, 128, 150, None), (2, 80, None, 2.0), (3, 256, 33, 5.0)],
)
def test_tree_attention(seed, head_dim, window, softcap, shared_memory_kilobytes):
    shared_memory_bytes = shared_memory_kilobytes * 1024
    if DEVICE.type == "cuda" and shared_memory_bytes > config.get_shared_memory_bytes(DEVICE):
        pytest.skip("needs a GPU with more shared memory")
    attention_config = attention.AttentionConfig(window, softcap)
    for index, tiles in enumerate(config.get_tile_candidates(head_dim, shared_memory_bytes)):
        batch = create_packed_batch(10 * seed + index, 4, 200, shares_prefixes=True)
        ends, positions = (torch.as_tensor(x, device=DEVICE) for x in (batch.ends, batch.positions))
        backend = create_backend(config.KernelConfig(tiles=tiles))
        attend = backend.plan_tree_attention(ends, positions, attention_config, head_dim)
        actual, _ = compare_attention(attend, batch, attention_config, head_dim)
        assert has_row_padding(actual[0].flatten(1), ROW_PADDING)


def test_tree_attention_rejects_int32_offset_overflow():
    q, indices = torch.empty(2**18, 64, 128, device="meta"), torch.empty(2**18, device="meta")
    backend = create_backend(KERNELS, row_padding=0)
    attend = backend.plan_tree_attention(indices, indices, attention.AttentionConfig(), 128)
    with pytest.raises(UserError, match="max_length below 262,144"):
        attend(q, q, q)


@needs_gpu
@pytest.mark.parametrize("window", [None, 100])
def test_flash_attention_is_correct_and_deterministic(window):
    batch = create_packed_batch(0, 4, 900, shares_prefixes=False)
    attention_config = attention.AttentionConfig(window)
    attend = create_backend(FLASH_KERNELS).plan_attention(batch, attention_config, 64)
    assert isinstance(attend, FlashAttention)
    actual, inputs = compare_attention(attend, batch, attention_config, 64)
    for _ in range(5):
        assert all(map(torch.equal, actual, compute_with_gradients(attend, inputs)))
    assert not torch.are_deterministic_algorithms_enabled()


@needs_gpu
def test_flash_attention_backward_uses_forward_dropout_mask():
    batch = create_packed_batch(0, shares_prefixes=False)
    attention_config = attention.AttentionConfig(dropout=0.5)
    attend = create_backend(FLASH_KERNELS).plan_attention(batch, attention_config, 64)
    assert isinstance(attend, FlashAttention)
    q, k, v = (create_random_tensor(len(batch.token_ids), 2, 64).requires_grad_() for _ in range(3))
    out = attend(q / 8, k, v)
    assert not torch.equal(out, attend(q / 8, k, v))
    out.backward(out.detach())  # The output is linear in v, so <grad v, v> equals <out, out>.
    assert (v.grad.float() * v).sum().item() == pytest.approx(
        out.float().square().sum().item(), 0.01
    )


@pytest.mark.parametrize("seed", range(20))
def test_flash_attention_is_planned_only_without_shared_prefixes(seed):
    shared = create_packed_batch(seed, 3, 20, shares_prefixes=True)
    unshared = create_packed_batch(seed, 3, 20, shares_prefixes=False)
    backend, attention_config = create_backend(FLASH_KERNELS), attention.AttentionConfig()
    assert len(backend.plan_attention(unshared, attention_config, 64).offsets) == 4
    attend = backend.plan_attention(shared, attention_config, 64)
    if isinstance(attend, FlashAttention):  # Then every sequence starts at position 0.
        assert not shared.positions[attend.offsets[:-1].cpu().numpy()].any()
    else:
        assert len(shared.token_ids) < len(unshared.token_ids)


@pytest.mark.parametrize(
    ("vocabulary_size", "softcap"), [(99, None), (40_001, None), (33_024, 3.0)]
)
def test_cross_entropy(triton_functions, vocabulary_size, softcap):
    logits = 4 * create_random_tensor(7, vocabulary_size)
    targets = torch.randint(vocabulary_size, (7, 1), device=DEVICE)
    targets[0], targets[1] = logits[0].argmax(), vocabulary_size - 1
    scale = torch.rand(7, 1, device=DEVICE)
    expected = fused.compute_cross_entropy(logits.float(), targets, scale, softcap)
    actual = triton_functions.compute_cross_entropy(logits, targets, scale, softcap)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-5)
    assert_close_in_norm(actual[1], expected[1])
    assert actual[1] is logits


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_cross_entropy_propagates_non_finite_logits(triton_functions, value):
    logits, scale = create_random_tensor(2, 99), torch.ones(2, 1, device=DEVICE)
    logits[1, 50] = value
    losses, _ = triton_functions.compute_cross_entropy(logits, scale.long(), scale, None)
    assert losses.isfinite().flatten().tolist() == [True, False]


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("norm_class", "width"), [(LlamaRMSNorm, 896), (Gemma2RMSNorm, 48)])
def test_rms_norm(triton_functions, norm_class, width, is_trained):
    norm = create_norm(norm_class, width, is_trained)
    branch_norm = (
        create_norm(norm_class, width, is_trained) if norm_class is Gemma2RMSNorm else None
    )
    inputs = create_random_tensor(19, width, dtype=torch.float32), create_random_tensor(19, width)
    actual, expected = (
        compute_with_gradients(
            lambda *x, function=function: function(*x, branch_norm, norm),
            inputs,
            get_trained_parameters(norm, branch_norm),
        )
        for function in (triton_functions.add_and_normalize, fused.add_and_normalize)
    )
    assert_close_in_norm(actual, expected)
    assert has_row_padding(actual[1], ROW_PADDING) and has_row_padding(actual[3], ROW_PADDING)


@pytest.mark.parametrize(
    ("norm_class", "is_trained", "heads"),
    [
        (None, False, fused.HeadConfig(14, 2, 64, 0.125)),
        (LlamaRMSNorm, True, fused.HeadConfig(4, 1, 96, 0.3)),
        (Gemma2RMSNorm, False, fused.HeadConfig(3, 3, 16, 1.0)),
    ],
)
def test_rotary(triton_functions, norm_class, is_trained, heads):
    norms = [norm_class and create_norm(norm_class, heads.head_dim, is_trained) for _ in range(2)]
    angles = 3 * create_random_tensor(11, 1, heads.head_dim // 2, dtype=torch.float32)
    qkv = create_random_tensor(
        11, (heads.query_head_count + 2 * heads.kv_head_count) * heads.head_dim
    )
    actual, expected = (
        compute_with_gradients(
            lambda x, function=function: function(x, heads, *norms, (angles.cos(), angles.sin())),
            [qkv],
            get_trained_parameters(*norms),
        )
        for function in (triton_functions.split_heads, fused.split_heads)
    )
    assert_close_in_norm(actual, expected)
    assert has_row_padding(actual[3], ROW_PADDING)


@pytest.mark.parametrize(("name", "width"), [("silu", 1500), ("gelu_pytorch_tanh", 48)])
def test_gated_activation(triton_functions, name, width):
    x = 3 * create_random_tensor(5, 2 * width)
    options = {"activation": ACT2FN[name], "is_gated": True}
    x[0, :2] = torch.tensor([-300.0, 30.0])
    actual = compute_with_gradients(partial(triton_functions.apply_activation, **options), [x])
    expected = compute_with_gradients(partial(fused.apply_activation, **options), [x.float()])
    assert_close_in_norm(actual, expected)
    assert all(has_row_padding(tensor, ROW_PADDING) for tensor in actual)


@pytest.mark.parametrize("dtype", [DTYPE, torch.float32])
def test_weight_copies_are_bit_identical(dtype):
    shapes = (1, 700), (40, 16), (128, 300), (7, 513)
    sources = [create_random_tensor(*shape, dtype=torch.float32) for shape in shapes]
    options = [{}, {"scale": 0.3}, {"is_dithered": True}]
    options.append({"is_dithered": True, "offset": sources[3].mean(0)})
    results = []
    for run_copies in (copy_weights, lambda copies: plan_weight_copies(copies, KERNELS)()):
        storages = [
            torch.zeros(row_count, width + 5, dtype=dtype, device=DEVICE)
            for row_count, width in shapes
        ]
        run_copies(
            [
                WeightCopy(source, storage[:, :-5], **keywords)
                for source, storage, keywords in zip(sources, storages, options, strict=True)
            ]
        )
        results.append(storages)
    assert all(map(torch.equal, *results))


def test_matmul_accumulates_in_fp32():
    left, right = create_random_tensor(200, 24), create_random_tensor(200, 64)
    accumulator = torch.full((24, 16), 1000.0, device=DEVICE)
    accumulate_matmul(accumulator, left.T, right[:, 16:32], 0.5)
    expected = 1000 + 0.5 * left.T.double() @ right[:, 16:32].double()
    torch.testing.assert_close(accumulator.double(), expected, rtol=0, atol=2e-3)
