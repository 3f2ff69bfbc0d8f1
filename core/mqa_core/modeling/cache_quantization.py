"""The rounding of a quantized KV cache, as serving engines apply it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

_BLOCK_SIZE = 32
_SCALE_BITS = 16
_MIN_ROTATION_SIZE = 64


def round_to_blocks(values: Tensor, bits: int) -> Tensor:
    """Round the last dimension as ggml's q4_0 or q8_0 does: blocks of 32 values that share a float16 scale."""
    size = values.shape[-1]
    blocks = torch.nn.functional.pad(values.float(), (0, -size % _BLOCK_SIZE)).unflatten(-1, (-1, _BLOCK_SIZE))
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    # With 4 bits the extreme value maps to -8, so that all 16 levels are used.
    scale, limit = (extreme / -8, 7) if bits == 4 else (extreme.abs() / 127, 127)
    levels = (blocks / scale + 0.5).nan_to_num().floor().clamp(max=limit)
    return (levels * scale.half().float()).flatten(-2)[..., :size].to(values.dtype)


@cache
def get_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal, symmetric [size, size] matrix. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    return matrix.to(device)


@dataclass(frozen=True)
class CacheFormat:
    """`ggml` is llama.cpp's q4_0 or q8_0. `fp8` is the unscaled E4M3 of vLLM and SGLang."""

    bits: int
    name: str = "ggml"

    @property
    def bytes_per_value(self) -> float:
        return (self.bits + (_SCALE_BITS / _BLOCK_SIZE if self.name == "ggml" else 0)) / 8

    def round_states(self, states: Tensor, is_key: bool) -> Tensor:
        """`states` is [batch, KV heads, tokens, head_dim]."""
        if self.name == "fp8":
            limit = torch.finfo(torch.float8_e4m3fn).max
            return states.clamp(-limit, limit).to(torch.float8_e4m3fn).to(states.dtype)
        head_dim = states.shape[-1]
        if head_dim % _MIN_ROTATION_SIZE:
            return round_to_blocks(states, self.bits)
        # llama.cpp spreads outliers by a rotation: of keys in the largest possible groups, and of values in 64s.
        rotation = get_hadamard_matrix(head_dim & -head_dim if is_key else _MIN_ROTATION_SIZE, states.device)
        rotated = states.float().unflatten(-1, (-1, len(rotation))) @ rotation
        return (round_to_blocks(rotated, self.bits) @ rotation).flatten(-2).to(states.dtype)


class QuantizingCache(DynamicCache):
    """Attention reads what `update` returns, so every position sees rounded keys and values, its own included."""

    def __init__(self, config: Any, cache_format: CacheFormat | None, should_store: bool) -> None:
        super().__init__(config=config)
        self._format, self._should_store = cache_format, should_store

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._format:
            keys, values = self._format.round_states(keys, True), self._format.round_states(values, False)
        return super().update(keys, values, *args, **kwargs) if self._should_store else (keys, values)
