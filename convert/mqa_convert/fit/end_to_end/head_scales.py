"""Learned scales for each head and channel, at the outputs of Q, K and V and at the input of O.

The gradient of one weight is mostly noise, so its steps must be tiny. The gradient of a scale sums over thousands of
weights, so a scale can move by a few percent within one epoch.

`log_scales` are [heads, 1 + d]: the head's own, then its channels'. `tensors` are by name in the attention module.
"""

import torch
from torch import Tensor

from mqa_core.architectures.spec import Architecture

_CHANNEL_WEIGHT = 0.5  # A channel's gradient is noisier than a head's, so it moves more slowly.


def _get_head_dimensions(architecture: Architecture, projection: str, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Return the projection's tensors that have a dimension of heads, with the index of that dimension."""
    if projection == architecture.family.output_projection:
        return {f"{projection}.weight": 1}
    return {name: 0 for name in (f"{projection}.weight", f"{projection}.bias") if name in tensors}


def apply_head_scales(
    architecture: Architecture, projection: str, tensors: dict[str, Tensor], log_scales: Tensor
) -> dict[str, Tensor]:
    # scale - 1 is rounded to the tensors' dtype, since 16 bits would round a scale near 1 to exactly 1.
    increments = (log_scales[:, :1] + _CHANNEL_WEIGHT * log_scales[:, 1:]).flatten().expm1()
    scaled = dict(tensors)
    for name, dim in _get_head_dimensions(architecture, projection, tensors).items():
        heads_last = tensors[name].movedim(dim, -1)
        scaled[name] = heads_last.addcmul(heads_last, increments.to(heads_last)).movedim(-1, dim)
    return scaled


def compute_log_scale_gradient(
    architecture: Architecture, projection: str, tensors: dict[str, Tensor], gradients: dict[str, Tensor]
) -> Tensor:
    """Return [heads, 1 + d] from the scaled `tensors` and their `gradients`."""
    parts = [
        (tensors[name] * gradients[name]).movedim(dim, 0).reshape(tensors[name].shape[dim], -1).sum(1).float()
        for name, dim in _get_head_dimensions(architecture, projection, tensors).items()
    ]
    channel_gradients = torch.stack(parts).sum(0).view(-1, architecture.head_dim)
    return torch.column_stack([channel_gradients.sum(1), _CHANNEL_WEIGHT * channel_gradients])
