"""Convert saved training weights back into the student checkpoint's tensors."""

from functools import partial
from pathlib import Path

import numpy as np
from torch import nn

from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor, read_safetensors_header
from mqa_core.checkpoint.writer import Replacements
from mqa_core.modeling.loading import Model
from mqa_core.modeling.parameter_mapping import find_stored_names, load_tensor

_LORA_A, _LORA_B = ".lora_A.default.weight", ".lora_B.default.weight"


def _merge_adapter(original: TensorReference, lora_layer: Model) -> np.ndarray:
    return original.load_array().astype(np.float32) + lora_layer.get_delta_weight("default").numpy()


def _extract_trained_part(original: TensorReference, trained: TensorReference, index: int, count: int) -> np.ndarray:
    """`trained` is the concatenation of `count` stored tensors, of which `original` has this `index`."""
    values = trained.load_array().reshape(count, -1)[index].reshape(original.shape)
    if trained.dtype in (original.dtype, "F32"):
        return values
    # Only the update is taken from a narrower compute type, so that the student keeps its precision.
    initial = original.load_array()
    return initial.astype(np.float32) + (values.astype(np.float32) - initial.astype(values.dtype).astype(np.float32))


def build_replacements(checkpoint: Checkpoint, student: Model, weights_path: Path) -> Replacements:
    """Return the trained weights, with LoRA adapters merged. This replaces the adapter weights of `student`."""
    saved, replacements = read_safetensors_header(weights_path), {}
    for name, tensor in saved.items():
        if name.endswith((_LORA_A, _LORA_B)):
            # In float32, since PEFT rounds the delta to the adapter's dtype.
            weight = nn.Parameter(load_tensor(tensor).float(), requires_grad=False)
            student.get_submodule(name.removesuffix(".weight")).weight = weight
        if name.endswith(_LORA_B):
            lora_layer = student.get_submodule(module_name := name.removesuffix(_LORA_B))
            shape = (lora_layer.out_features, lora_layer.in_features)
            (stored_name,) = find_stored_names(checkpoint, student, f"{module_name}.weight", shape)
            original = checkpoint.tensors[stored_name]
            replacements[stored_name] = create_lazy_tensor(
                original, shape, partial(_merge_adapter, original, lora_layer)
            )
        elif not name.endswith(_LORA_A):
            stored_names = find_stored_names(checkpoint, student, name, tensor.shape)
            for index, stored_name in enumerate(stored_names):
                original = checkpoint.tensors[stored_name]
                extract = partial(_extract_trained_part, original, tensor, index, len(stored_names))
                replacements[stored_name] = create_lazy_tensor(original, original.shape, extract)
    # A tied LM head that is also stored must stay equal to the embedding, or transformers would untie the two.
    first_names: dict[object, str] = {}
    for name, weight in student.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(weight, checkpoint.get_canonical_name(name))
        if first_name in replacements:
            replacements.setdefault(checkpoint.get_canonical_name(name), replacements[first_name])
    return replacements
