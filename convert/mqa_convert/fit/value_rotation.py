"""Rotate each value head, which changes no output, so that quantizing loses less.

The merge leaves V in principal components, whose sizes differ widely, and a quantizer's block shares one scale.
"""

import torch
from torch import Tensor

from mqa_core.architectures.spec import Architecture
from mqa_core.runtime.seeding import create_generator


def rotate_values(architecture: Architecture, tensors: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """`tensors` are one layer's, by name in the attention module."""
    if architecture.settings.get("clip_qkv") or architecture.family.has_query_gate:  # Both act on each channel.
        return tensors
    family, head_dim, rotated = architecture.family, architecture.head_dim, dict(tensors)
    output = tensors[output_name := f"{family.output_projection}.weight"]
    # Random, since llama.cpp's own Hadamard rotation would undo another one.
    rotation = torch.linalg.qr(torch.randn(head_dim, head_dim, generator=create_generator(seed, "value basis"))).Q
    rotation = rotation.to(output.device)
    rotated[output_name] = (output.float().unflatten(1, (-1, head_dim)) @ rotation.T).flatten(1).to(output.dtype)
    for kind in ("weight", "bias"):
        if (names := [f"{projection}.{kind}" for projection in family.qkv_projections])[-1] in tensors:
            query, key, value = architecture.split_qkv([tensors[name] for name in names])
            value = (
                (rotation @ value.float().reshape(architecture.kv_heads, head_dim, -1))
                .view(value.shape)
                .to(value.dtype)
            )
            rotated.update(zip(names, architecture.fuse_qkv([query, key, value], torch.cat), strict=True))
    return rotated
