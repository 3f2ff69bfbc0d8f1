"""Helpers for the adapters."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from mqa_core.architectures.family import Config
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor

Tensors = dict[str, TensorReference]

_COPIED_KEYS = (
    "vocab_size",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "dtype",
    "torch_dtype",
    "initializer_range",
)


def create_config(old: Config, model_type: str, architecture: str, **settings: object) -> Config:
    kept = {key: old[key] for key in _COPIED_KEYS if key in old}
    return {"architectures": [architecture], "model_type": model_type, **kept, **settings}


def rename_tensors(old: Tensors, modules: Mapping[str, str]) -> Tensors:
    """The weights and biases of `modules`, under their new names. {} is a layer index. Others are dropped."""
    new = {}
    for before, after in modules.items():
        pattern = re.compile(r"(?:^|\.)" + re.escape(before).replace(r"\{\}", r"(\d+)") + r"\.(weight|bias)$")
        for name, tensor in old.items():
            if match := pattern.search(name):
                *layer, part = match.groups()
                new[f"{after.format(*layer)}.{part}"] = tensor
    return new


def transform_tensor(tensor: TensorReference, transform: Callable[[np.ndarray], np.ndarray]) -> TensorReference:
    """`transform` must preserve the shape."""
    return create_lazy_tensor(tensor, tensor.shape, lambda: transform(tensor.load_array()))


def fuse_qkv_by_head(parts: list[TensorReference], heads: int) -> TensorReference:
    """Fuse the Q, K and V tensors in `parts`, each [heads * head_dim, ...], in the "grouped" layout."""
    first = parts[0]
    return create_lazy_tensor(
        first,
        (3 * first.shape[0], *first.shape[1:]),
        lambda: np.concatenate([part.load_array().reshape(heads, -1) for part in parts], 1),
    )
