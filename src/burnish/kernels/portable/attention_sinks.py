"""Attention sinks: a learned logit for each head, which takes part in every query's softmax.

Any attention kernel computes them as one more key, with a zero value, that all queries see. Extra
channels hold the logit in the queries, and a one in that key alone.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.data.packing import PackedBatch
from burnish.kernels.portable.attention import AttentionFunction

SINK_CHANNEL_COUNT = 8  # Rows stay aligned to 16 bytes.
_SINK_POSITION = 2**30  # No query is a window's length past it.


def prepend_sink_token(batch: PackedBatch) -> PackedBatch:
    """Only the fields that attention reads are updated."""
    ends = np.r_[len(batch.ends), batch.ends] + 1
    return replace(batch, positions=np.r_[_SINK_POSITION, batch.positions], ends=ends)


def append_sink_channels(q: Tensor, sinks: Tensor) -> Tensor:
    channels = functional.pad(sinks.to(q.dtype)[:, None], (0, SINK_CHANNEL_COUNT - 1))
    return torch.cat([q, channels.expand(len(q), -1, -1)], 2)


def attend_with_sink(attend: AttentionFunction, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`attend` is planned for `prepend_sink_token`, and `q` has its sink channels."""
    head_dim = k.shape[2]
    k, v = (functional.pad(x, (0, SINK_CHANNEL_COUNT, 0, 0, 1, 0)) for x in (k, v))
    k[0, :, head_dim].fill_(1)
    return attend(q, k, v)[..., :head_dim]
