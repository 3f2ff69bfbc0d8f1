"""The GQA paper's conversion (Ainslie et al., 2023): each new K and V head is the mean of adjacent old ones."""

from functools import partial

import numpy as np

from mqa_convert.per_head_tensors import mean_pool_heads, regroup_per_head_tensors
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor
from mqa_core.checkpoint.writer import Replacements


def _pool_projection(
    tensor: TensorReference, source: Architecture, target: Architecture, groups: np.ndarray
) -> np.ndarray:
    if not source.family.fused_layout:
        return mean_pool_heads(tensor.load_array(), groups)
    query, key, value = source.split_qkv([tensor.load_array()])
    return target.fuse_qkv([query, mean_pool_heads(key, groups), mean_pool_heads(value, groups)], np.concatenate)[0]


def mean_pool_checkpoint(checkpoint: Checkpoint, target: Architecture) -> Replacements:
    source, family = checkpoint.architecture, target.family
    groups = np.arange(source.kv_heads).reshape(target.kv_heads, -1)
    replacements: dict[str, TensorReference | None] = {}
    for layer_index in source.converted_layer_indices:
        tensors = checkpoint.get_attention_tensors(layer_index)
        changes = regroup_per_head_tensors(source, tensors, groups)
        for name, tensor in tensors.items():
            if (projection := name.split(".")[0]) in family.qkv_projections[-2:]:
                shape = (target.projection_shapes[projection][0], *tensor.shape[1:])
                changes[name] = create_lazy_tensor(
                    tensor, shape, partial(_pool_projection, tensor, source, target, groups)
                )
        replacements |= {f"{family.get_attention_name(layer_index)}.{name}": new for name, new in changes.items()}
    return replacements
