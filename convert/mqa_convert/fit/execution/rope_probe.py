"""Recover a layer's RoPE pairs and frequencies by running its attention module."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.execution.layer_runner import Layer
from mqa_convert.fit.solvers.attention_weights import RopeLayout
from mqa_core.modeling.hooks import ForwardArguments, StopForward, override_forward


class _KeyRecorder:
    """Takes the place of a KV cache, which receives the keys after RoPE."""

    def get_seq_length(self, layer_index: int) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> None:
        self.keys = keys
        raise StopForward


def _return_constant(value: Tensor) -> Callable[..., Tensor]:
    return lambda *_: value


def probe_rope_layout(layer: Layer) -> RopeLayout:
    """Send each unit vector through the first KV head at position 1, which gives the rotation matrix.

    No attention weight is used, so `layer` may be a student that has none yet.
    """
    architecture, head_dim = layer.architecture, layer.architecture.head_dim
    if architecture.is_encoder_decoder:
        return RopeLayout.from_rotation_matrix(torch.eye(head_dim, device=layer.device))
    batch = Batch(torch.zeros(head_dim, 2, dtype=torch.long))
    hidden = torch.ones(head_dim, 2, architecture.hidden_size, device=layer.device, dtype=layer.dtype)
    inputs, arguments = layer.capture_attention_arguments(hidden, batch)
    # [heads * head_dim, windows, length]
    query, key = (
        hidden.new_zeros(n * head_dim, head_dim, 2) for n in (architecture.query_heads, architecture.kv_heads)
    )
    key[:head_dim, :, 1] = torch.eye(head_dim)
    parts = architecture.fuse_qkv([query, key, key], torch.cat, query if architecture.family.has_query_gate else None)
    outputs = zip(architecture.family.qkv_projections, parts, strict=True)
    overrides: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(
        layer.attention_norms.values(), lambda inputs: inputs
    )
    for name, output in outputs:
        overrides[layer.attention.get_submodule(name)] = _return_constant(output.permute(1, 2, 0).contiguous())
    recorder = _KeyRecorder()
    caches = {name: recorder for name in ("cache", "layer_past") if name in arguments.kwargs}
    with override_forward(overrides), suppress(StopForward):
        ForwardArguments(arguments.args, arguments.kwargs | caches).call_module(layer.attention, inputs)
    return RopeLayout.from_rotation_matrix(recorder.keys[:, 0, 1].T.float())
