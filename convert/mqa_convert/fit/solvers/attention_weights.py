"""The model-independent form of an attention module. In shapes, d is head_dim."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RopeLayout:
    """A head's channels as complex numbers that rotate with the position. Non-rotary pairs have frequency 0."""

    channels: Tensor  # [2, d/2]: the indices of the real parts, and of the imaginary parts
    inverse_frequencies: Tensor  # [d/2], in radians per token

    @classmethod
    def from_rotation_matrix(cls, rotation: Tensor) -> "RopeLayout":
        """`rotation` [d, d] advances a key by one position."""
        real, imaginary = rotation.T.triu(1).nonzero().T
        non_rotary_channels = (rotation.count_nonzero(1) <= 1).nonzero()[:, 0]
        channels = torch.cat([torch.stack([real, imaginary]), non_rotary_channels.view(2, -1)], 1)
        return cls(channels, torch.atan2(rotation[channels[1], channels[0]], rotation[channels[0], channels[0]]))

    def to_complex(self, rows: Tensor) -> Tensor:
        """[heads * d, inputs] to [heads, d/2, inputs]."""
        return torch.complex(*rows.unflatten(0, (-1, self.channels.numel()))[:, self.channels].unbind(1))

    def to_real(self, pairs: Tensor) -> Tensor:
        """[..., d/2, inputs] to [heads * d, inputs]."""
        return torch.cat([pairs.real, pairs.imag], -2)[..., self.channels.flatten().argsort(), :].flatten(0, -2)


@dataclass(frozen=True, eq=False)
class AttentionWeights:
    """Query head h uses KV head h // group size. A bias is its matrix's last column, for an input fixed at 1."""

    query: Tensor  # [query heads * d, inputs]
    key: Tensor  # [KV heads * d, inputs]
    value: Tensor  # [KV heads * d, inputs]
    output: Tensor  # [hidden, query heads * d (+ 1)]
    groups: Tensor  # [KV heads, members]: the source KV heads that were merged into each
    rope: RopeLayout
    gate: Tensor | None = None  # As `query`. Its sigmoid scales each channel of the head outputs.
    # Of the Q norm and the K norm, if they are not the source's: [d], or [heads * d] for a norm over all heads.
    norm_gains: Sequence[Tensor] = ()

    @property
    def matrices(self) -> list[Tensor]:
        return [self.query, self.key, self.value, self.output, *([] if self.gate is None else [self.gate])]

    @property
    def kv_heads(self) -> int:
        return len(self.groups)

    @property
    def head_dim(self) -> int:
        return len(self.key) // self.kv_heads

    def replace_matrices(self, matrices: list[Tensor]) -> "AttentionWeights":
        query, key, value, output, *gate = matrices
        return replace(self, query=query, key=key, value=value, output=output, gate=next(iter(gate), None))

    def combine(self, other: "AttentionWeights", function: Callable[[Tensor, Tensor], Tensor]) -> "AttentionWeights":
        """Apply `function` to each matrix and gain, and its counterpart in `other`."""
        gains = list(map(function, self.norm_gains, other.norm_gains))
        return replace(self.replace_matrices(list(map(function, self.matrices, other.matrices))), norm_gains=gains)

    def transform_matrices(self, query: Transform, key: Transform, output: Transform) -> "AttentionWeights":
        """`query` also transforms the gate, and `key` the values."""
        pairs = zip((query, key, key, output, query), self.matrices, strict=False)
        return self.replace_matrices([transform(matrix) for transform, matrix in pairs])


class Sensitivity(NamedTuple):
    """Second moments of the gradients of the teacher's log-probabilities, at one attention module."""

    output: Tensor  # [hidden, hidden], with mean eigenvalue 1
    keys: Tensor  # [KV heads]
    values: Tensor  # [KV heads]
