"""Triton flash attention for a `TreeMask`, with grouped queries and logit soft-capping.

Each kernel loops over the unmasked blocks and then over the partly masked ones. No kernel uses
atomic operations, so results are deterministic.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_RUNTIME_INTEGERS = ["length", "list_stride", "window"]


@triton.jit
def _load_rows(
    pointer, rows, row_stride, length,
    MASKED: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_DIM)
    pointers = pointer + rows[:, None] * row_stride + columns[None, :]
    if DIM != BLOCK_DIM:
        values = tl.load(pointers, (rows < length)[:, None] & (columns < DIM)[None, :], other=0.0)
    elif MASKED:
        values = tl.load(pointers, (rows < length)[:, None], other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _store_rows(
    pointer, values, rows, row_stride, length, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
):  # fmt: skip
    columns = tl.arange(0, BLOCK_DIM)
    pointers = pointer + rows[:, None] * row_stride + columns[None, :]
    in_bounds = (rows < length)[:, None] & (columns < DIM)[None, :]
    tl.store(pointers, values.to(pointer.dtype.element_ty), in_bounds)


@triton.jit
def _compute_scores(
    products, queries, keys, ends, positions, length, window,
    MASKED: tl.constexpr, HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Masked scores, and their derivative by `products`. `queries` and `keys` are 2D indices."""
    derivative = 1.0
    if SOFTCAP > 0:
        tanh = 2 * tl.sigmoid(products * (2 / SOFTCAP)) - 1
        products, derivative = tanh * SOFTCAP, 1 - tanh * tanh
    if MASKED:
        visible = (keys <= queries) & (queries < tl.load(ends + keys, keys < length, other=0))
        if HAS_WINDOW:
            query_positions = tl.load(positions + queries, queries < length, other=0)
            key_positions = tl.load(positions + keys, keys < length, other=0)
            visible &= query_positions - key_positions < window
        products = tl.where(visible, products, float("-inf"))
    return products, derivative


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def forward_kernel(
    Q, K, V, OUT, LSE, ends, positions, block_lists, block_counts, length, list_stride, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    OUT_STRIDE: tl.constexpr, HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # Later query blocks see more keys, so they start first.
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    kv_offset = head // (HEADS // KV_HEADS) * DIM
    queries = block * QUERIES + tl.arange(0, QUERIES)
    q = _load_rows(Q + head * DIM, queries, HEADS * DIM, length, True, DIM, BLOCK_DIM)
    row_max = tl.full([QUERIES], -1e30, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    start = 0
    for MASKED in tl.static_range(2):
        stop = tl.load(block_counts + 2 * block + MASKED)
        for index in range(start, stop):
            keys = tl.load(block_lists + block * list_stride + index) * KEYS + tl.arange(0, KEYS)
            k = _load_rows(K + kv_offset, keys, KV_HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            v = _load_rows(V + kv_offset, keys, KV_HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            scores, _ = _compute_scores(
                tl.dot(q, tl.trans(k)), queries[:, None], keys[None, :],
                ends, positions, length, window, MASKED, HAS_WINDOW, SOFTCAP,
            )  # fmt: skip
            new_max = tl.maximum(row_max, tl.max(scores, 1) * LOG2_E)
            weights = tl.exp2(scores * LOG2_E - new_max[:, None])
            correction = tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * correction + tl.sum(weights, 1)
            out = tl.dot(weights.to(v.dtype), v, out * correction[:, None])
        start = stop
    row_sum = tl.maximum(row_sum, 1e-30)  # Rows past `length` see no key.
    out = out / row_sum[:, None]
    _store_rows(OUT + head * DIM, out, queries, OUT_STRIDE, length, DIM, BLOCK_DIM)
    tl.store(LSE + head * length + queries, row_max + tl.log2(row_sum), queries < length)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def query_backward_kernel(
    Q, K, V, OUT, LSE, GRAD, GRAD_Q, DELTA,
    ends, positions, block_lists, block_counts, length, list_stride, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    OUT_STRIDE: tl.constexpr, HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, block = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    kv_offset = head // (HEADS // KV_HEADS) * DIM
    queries = block * QUERIES + tl.arange(0, QUERIES)
    q = _load_rows(Q + head * DIM, queries, HEADS * DIM, length, True, DIM, BLOCK_DIM)
    grad = _load_rows(GRAD + head * DIM, queries, HEADS * DIM, length, True, DIM, BLOCK_DIM)
    out = _load_rows(OUT + head * DIM, queries, OUT_STRIDE, length, True, DIM, BLOCK_DIM)
    delta = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(DELTA + head * length + queries, delta, queries < length)
    lse = tl.load(LSE + head * length + queries, queries < length, other=0.0)
    grad_q = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    start = 0
    for MASKED in tl.static_range(2):
        stop = tl.load(block_counts + 2 * block + MASKED)
        for index in range(start, stop):
            keys = tl.load(block_lists + block * list_stride + index) * KEYS + tl.arange(0, KEYS)
            k = _load_rows(K + kv_offset, keys, KV_HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            v = _load_rows(V + kv_offset, keys, KV_HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            scores, derivative = _compute_scores(
                tl.dot(q, tl.trans(k)), queries[:, None], keys[None, :],
                ends, positions, length, window, MASKED, HAS_WINDOW, SOFTCAP,
            )  # fmt: skip
            weights = tl.exp2(scores * LOG2_E - lse[:, None])
            grad_scores = weights * (tl.dot(grad, tl.trans(v)) - delta[:, None]) * derivative
            grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)
        start = stop
    _store_rows(GRAD_Q + head * DIM, grad_q, queries, HEADS * DIM, length, DIM, BLOCK_DIM)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def key_backward_kernel(
    Q, K, V, LSE, DELTA, GRAD, GRAD_K, GRAD_V,
    ends, positions, block_lists, block_counts, length, list_stride, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    OUT_STRIDE: tl.constexpr, HAS_WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, block = tl.program_id(0), tl.program_id(1)
    keys = block * KEYS + tl.arange(0, KEYS)
    k = _load_rows(K + kv_head * DIM, keys, KV_HEADS * DIM, length, True, DIM, BLOCK_DIM)
    v = _load_rows(V + kv_head * DIM, keys, KV_HEADS * DIM, length, True, DIM, BLOCK_DIM)
    grad_k = tl.zeros([KEYS, BLOCK_DIM], tl.float32)
    grad_v = tl.zeros([KEYS, BLOCK_DIM], tl.float32)
    start = 0
    for MASKED in tl.static_range(2):
        stop = tl.load(block_counts + 2 * block + MASKED) * GROUP
        for index in range(start, stop):
            head = kv_head * GROUP + index % GROUP
            query_block = tl.load(block_lists + block * list_stride + index // GROUP)
            queries = query_block * QUERIES + tl.arange(0, QUERIES)
            offset = head * DIM
            q = _load_rows(Q + offset, queries, HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            grad = _load_rows(GRAD + offset, queries, HEADS * DIM, length, MASKED, DIM, BLOCK_DIM)
            lse = tl.load(LSE + head * length + queries, queries < length, other=0.0)
            delta = tl.load(DELTA + head * length + queries, queries < length, other=0.0)
            scores, derivative = _compute_scores(
                tl.dot(k, tl.trans(q)), queries[None, :], keys[:, None],
                ends, positions, length, window, MASKED, HAS_WINDOW, SOFTCAP,
            )  # fmt: skip
            weights = tl.exp2(scores * LOG2_E - lse[None, :])
            grad_v = tl.dot(weights.to(q.dtype), grad, grad_v)
            grad_scores = weights * (tl.dot(v, tl.trans(grad)) - delta[None, :]) * derivative
            grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)
        start = stop
    _store_rows(GRAD_K + kv_head * DIM, grad_k, keys, KV_HEADS * DIM, length, DIM, BLOCK_DIM)
    _store_rows(GRAD_V + kv_head * DIM, grad_v, keys, KV_HEADS * DIM, length, DIM, BLOCK_DIM)
