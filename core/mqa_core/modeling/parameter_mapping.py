"""Map a model's parameters to the tensors of its checkpoint."""

import math
import re

import numpy as np
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.safetensors_io import FLOAT_DTYPES, TensorReference
from mqa_core.modeling.loading import Model


def get_torch_dtype(tensor: TensorReference) -> torch.dtype:
    return getattr(torch, FLOAT_DTYPES[tensor.dtype].__name__)


def load_tensor(tensor: TensorReference) -> Tensor:
    """A stored tensor is memory-mapped, not copied."""
    data = torch.from_numpy(tensor.load_array().reshape(-1).view(np.uint8))
    return data.view(get_torch_dtype(tensor)).view(tensor.shape)


def _get_natural_sort_key(name: str) -> list[int | str]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def find_stored_names(checkpoint: Checkpoint, model: Model, name: str, shape: tuple[int, ...]) -> list[str]:
    """Return the tensors whose concatenation is the parameter `name`. transformers fuses experts as it loads them."""
    shapes = {checkpoint.resolve_tied_name(name): shape}
    if not shapes.keys() <= checkpoint.tensors.keys():
        parts = revert_weight_conversion(model, {name: torch.empty(shape, device="meta")})
        shapes = {checkpoint.get_canonical_name(part): tuple(tensor.shape) for part, tensor in parts.items()}
    for part, part_shape in shapes.items():
        checkpoint.require_tensor(part, part_shape)
    assert sum(map(math.prod, shapes.values())) == math.prod(shape)
    return sorted(shapes, key=_get_natural_sort_key)
