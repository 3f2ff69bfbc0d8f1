"""List the tensors of a weight file in either format, without reading their values."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mqa_core.checkpoint.safetensors_io import FLOAT_DTYPES, LazyTensor, TensorReference, read_safetensors_header
from mqa_core.errors import InputError


def _convert_to_array(tensor: Any, dtype: type) -> np.ndarray:
    import torch

    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().view(dtype)


def _read_pickled_weights(path: Path) -> dict[str, TensorReference]:
    import torch

    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} is damaged or holds more than weights. Pickled code is never run.") from None
    except (RuntimeError, EOFError, OSError, LookupError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise InputError(f"{path} does not hold tensors by name.")
    codes = {getattr(torch, dtype.__name__): code for code, dtype in FLOAT_DTYPES.items()}
    # A tensor of any other dtype is an obsolete attention mask or position buffer.
    return {
        name: LazyTensor(path, code, tuple(tensor.shape), partial(_convert_to_array, tensor, FLOAT_DTYPES[code]))
        for name, tensor in content.items()
        if (code := codes.get(tensor.dtype))
    }


def read_weight_file(path: Path) -> dict[str, TensorReference]:
    return _read_pickled_weights(path) if path.suffix == ".bin" else dict(read_safetensors_header(path))
