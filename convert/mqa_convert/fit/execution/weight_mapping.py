"""Convert between a layer's named tensors and the model-independent AttentionWeights."""

import torch
from torch import Tensor

from mqa_convert.fit.execution.layer_runner import Layer
from mqa_convert.fit.execution.rope_probe import probe_rope_layout
from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.norms import RmsNorms
from mqa_convert.per_head_tensors import regroup_per_head_tensors
from mqa_core.architectures.spec import Architecture
from mqa_core.modeling.parameter_mapping import get_torch_dtype, load_tensor


def read_attention_weights(teacher: Layer) -> AttentionWeights:
    """Read the weights from the checkpoint in float32, so that a 16-bit compute type costs them no precision."""
    architecture, stored = teacher.architecture, teacher.stored_tensors

    def read_matrix(projection: str) -> Tensor:
        parts = [stored[name] for name in (f"{projection}.weight", f"{projection}.bias") if name in stored]
        return torch.column_stack([load_tensor(part).to(teacher.device, torch.float32) for part in parts])

    *qkv_matrices, output = map(read_matrix, architecture.projection_shapes)
    query, key, value = architecture.split_qkv(qkv_matrices)
    groups = torch.arange(architecture.kv_heads)[:, None]
    gate = architecture.split_query_gate(qkv_matrices[0])[1] if architecture.family.has_query_gate else None
    return AttentionWeights(query, key, value, output, groups, probe_rope_layout(teacher), gate)


def _find_gain_names(layer: Layer) -> list[str]:
    """Return the names of the weights of the Q norm and the K norm, if they have any."""
    names = [f"{name}.weight" for initial in "qk" for name in layer.attention_norms if name.startswith(initial)]
    return [name for name in names if name in layer.stored_tensors]


def read_rms_norms(teacher: Layer) -> RmsNorms | None:
    """Return None if Q and K have no norms, or ones that subtract the mean."""
    norms = teacher.attention_norms
    if not norms or not all("RMS" in type(norm).__name__ for norm in norms.values()):
        return None
    weights = [load_tensor(teacher.stored_tensors[name]) for name in _find_gain_names(teacher)]
    offset = teacher.architecture.family.norm_weight_offset
    return RmsNorms([weight.to(teacher.device, torch.float32) + offset for weight in weights], "v_norm" in norms)


def _widen_norm_weight(target: Architecture, weight: Tensor) -> Tensor:
    """Return the weight of a Q or K norm, [source head_dim], for the wider head.

    The norm enlarges a zero-padded head by the root of `width_factor`, and discards the correction that Q carries.
    """
    offset = target.family.norm_weight_offset
    factor = (target.logit_correction / target.width_factor) ** 0.5
    return (weight.float() + offset).repeat_interleave(target.width_factor) * factor - offset


def build_attention_tensors(layer: Layer, weights: AttentionWeights, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return all tensors of the attention module of `layer`, by name. Gradients flow back to `weights`."""
    architecture, projections = layer.architecture, layer.architecture.projection_shapes
    others = {name: tensor for name, tensor in layer.stored_tensors.items() if name.split(".")[0] not in projections}
    regrouped = others | regroup_per_head_tensors(architecture, others, weights.groups.numpy())
    tensors = {name: load_tensor(tensor) for name, tensor in regrouped.items() if tensor}
    if architecture.width_factor > 1:
        tensors = {name: _widen_norm_weight(architecture, weight) for name, weight in tensors.items()}
    if weights.norm_gains:
        offset = architecture.family.norm_weight_offset
        tensors |= {name: gain - offset for name, gain in zip(_find_gain_names(layer), weights.norm_gains, strict=True)}
    tensors = {name: tensor.to(layer.device, dtype) for name, tensor in tensors.items()}
    matrices = [*architecture.fuse_qkv(weights.matrices[:3], torch.cat, weights.gate), weights.output]
    for projection, matrix in zip(projections, matrices, strict=True):
        if f"{projection}.bias" in layer.stored_tensors:
            matrix, tensors[f"{projection}.bias"] = matrix[:, :-1], matrix[:, -1].to(dtype).contiguous()
        tensors[f"{projection}.weight"] = matrix.to(dtype).contiguous()
    return tensors


def build_stored_tensors(layer: Layer, weights: AttentionWeights) -> dict[str, Tensor]:
    """As `build_attention_tensors`, in the dtypes of the source checkpoint."""
    tensors = build_attention_tensors(layer, weights, torch.float32)
    return {name: tensor.to(get_torch_dtype(layer.stored_tensors[name])) for name, tensor in tensors.items()}
