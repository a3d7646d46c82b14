"""Times alternative kernels on the user's GPU, and caches the results on disk."""

import hashlib
import json
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from burnish.kernels.cuda.config import AttentionTiles
from burnish.kernels.cuda.flash_attention import FlashAttention
from burnish.kernels.cuda.tree_mask import TreeMask
from burnish.kernels.portable.attention import AttentionConfig, AttentionFunction
from burnish.kernels.portable.fused import HeadConfig

if TYPE_CHECKING:
    from burnish.kernels.cuda.tree_attention import TreeAttention

_SEQUENCE_LENGTH, _SEQUENCE_COUNT = 1000, 16  # As in real data, sequences start inside tiles.


def describe_environment(dtype: torch.dtype, device: torch.device) -> str:
    """What a measurement depends on, apart from the model."""
    triton_version = import_module("triton").__version__ if find_spec("triton") else None
    return (
        f"{torch.cuda.get_device_name(device)}, {dtype}, burnish {version('burnish')}, "
        f"torch {torch.__version__}, triton {triton_version}"
    )


def load_or_measure(key: str, measure: Callable[[], Any]) -> Any:
    """The JSON value that `measure` returns. An unreadable or unwritable cache only costs time."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = cache_home / "burnish" / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, ValueError, KeyError):
        return json.loads(path.read_text())["result"]
    result = measure()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"key": key, "result": result}))
    return result


def measure_milliseconds(function: Callable[[], object], repeat_count: int = 7) -> float:
    """The median device time of `function`, including any time that it waits for the host."""
    function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeat_count + 1)]
    function()
    events[0].record()
    for event in events[1:]:
        function()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:]))


class AttentionBenchmark:
    """One layer's attention over unrelated sequences."""

    def __init__(
        self,
        heads: HeadConfig,
        config: AttentionConfig,
        row_padding: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        indices = torch.arange(_SEQUENCE_LENGTH * _SEQUENCE_COUNT, device=device)
        positions = indices % _SEQUENCE_LENGTH
        self.mask = TreeMask(indices - positions + _SEQUENCE_LENGTH, positions, config.window)
        self.config, self.row_padding = config, row_padding
        self.q, self.k, self.v, self.grad = (
            torch.randn((len(indices), count, heads.head_dim), dtype=dtype, device=device)
            for count in (
                heads.query_head_count,
                heads.kv_head_count,
                heads.kv_head_count,
                heads.query_head_count,
            )
        )
        self.q *= heads.scale

    def _create_attention(self, tiles: AttentionTiles) -> "TreeAttention":
        from burnish.kernels.cuda.tree_attention import TreeAttention

        return TreeAttention(self.mask, self.config.softcap, tiles, self.row_padding)

    def _create_launches(self, attention: "TreeAttention") -> list[Callable[[], object]]:
        """One for each field of `AttentionTiles`."""
        inputs = self.q, self.k, self.v
        out, lse = attention.run_forward(*inputs)
        _, delta = attention.run_query_backward(*inputs, out, lse, self.grad)
        return [
            partial(attention.run_forward, *inputs),
            partial(attention.run_query_backward, *inputs, out, lse, self.grad),
            partial(attention.run_key_backward, *inputs, lse, delta, self.grad),
        ]

    def measure_tiles(self, candidates: list[AttentionTiles]) -> list[list[float]]:
        """Milliseconds, by candidate and then by kernel."""
        import triton

        attentions = [self._create_attention(tiles) for tiles in candidates]
        with ThreadPoolExecutor() as executor, triton.AsyncCompileMode(executor):
            for attention in attentions:
                self._create_launches(replace(attention, compile_only=True))[-1]()
        return [[*map(measure_milliseconds, self._create_launches(x))] for x in attentions]

    def select_tiles(self, candidates: list[AttentionTiles]) -> AttentionTiles:
        times = torch.tensor(self.measure_tiles(candidates))
        fastest = enumerate(times.argmin(0).tolist())
        return AttentionTiles(*(candidates[index][kernel] for kernel, index in fastest))

    def _measure_attention(self, attend: AttentionFunction) -> float:
        inputs: list[Tensor] = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        with torch.enable_grad():
            return measure_milliseconds(
                lambda: torch.autograd.grad(attend(*inputs), inputs, self.grad)
            )

    def measure_tree_attention(self, tiles: AttentionTiles) -> float:
        return self._measure_attention(self._create_attention(tiles))

    def measure_flash_attention(self) -> float:
        offsets = torch.arange(_SEQUENCE_COUNT + 1, device=self.q.device) * _SEQUENCE_LENGTH
        attend = FlashAttention(offsets.int(), _SEQUENCE_LENGTH, self.config)
        return self._measure_attention(attend)
