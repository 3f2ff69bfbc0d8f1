"""Regroup the attention tensors that have an entry for each head, such as norm gains and sink logits.

Every `groups` is [target KV heads, members] of source KV head indices.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor


def mean_pool_heads(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[source KV heads * n, ...] to [target KV heads * n, ...]."""
    heads = values.reshape(groups.size, -1)
    accumulation_dtype = np.promote_types(np.float32, values.dtype)
    # One group at a time, so that the widened copy stays in the CPU cache.
    means = [heads[group].astype(accumulation_dtype).mean(0).astype(values.dtype) for group in groups]
    return np.stack(means).reshape(-1, *values.shape[1:])


def _reorder_heads(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return values.reshape(groups.size, -1)[groups.ravel()].reshape(values.shape)


def _transform_tensors(
    tensors: dict[str, TensorReference],
    name_pattern: str,
    source_heads: int,
    target_heads: int,
    transform: Callable[[np.ndarray], np.ndarray],
) -> dict[str, TensorReference | None]:
    names = list(dict.fromkeys(map(name_pattern.format, range(source_heads))))
    if names[0] not in tensors:
        return {}
    values = transform(np.concatenate([tensors[name].load_array() for name in names]))
    parts = zip(names, np.split(values, target_heads if len(names) > 1 else 1), strict=False)
    return dict.fromkeys(names) | {
        name: create_lazy_tensor(tensors[name], part.shape, part.copy) for name, part in parts
    }


def regroup_per_head_tensors(
    architecture: Architecture, tensors: dict[str, TensorReference], groups: np.ndarray
) -> dict[str, TensorReference | None]:
    """Return those of one attention module's `tensors` that change. None marks a tensor whose head is removed."""
    changes: dict[str, TensorReference | None] = {}
    heads = architecture.query_heads
    for pattern in architecture.family.per_query_head_tensors:
        changes |= _transform_tensors(tensors, pattern, heads, heads, partial(_reorder_heads, groups=groups))
    for pattern in architecture.family.per_kv_head_tensors:
        changes |= _transform_tensors(
            tensors, pattern, groups.size, len(groups), partial(mean_pool_heads, groups=groups)
        )
    return changes
