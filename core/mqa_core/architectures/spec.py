"""The shape of a model's attention."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mqa_core.architectures.families import MULTIMODAL_TEXT_TYPES
from mqa_core.architectures.family import Config, Family
from mqa_core.architectures.kv_cache import CacheLayout

_RECURRENT_LAYER_TYPES = ("conv", "linear_attention", "mamba")
_DRAFT_COUNT_KEYS = ("num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class Architecture:
    """A source or target model, in the class that the output will have."""

    family: Family
    config: Config  # The content of config.json.
    settings: Config  # The text model's part of `config`, with current key names and the class's defaults.
    adapted_from: str | None
    layer_count: int  # With those that are not converted. See `Family.layers_per_block`.
    hidden_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    # For a target with wider heads: its head_dim over the source's, and the source's softmax scale over its own.
    width_factor: int = 1
    logit_correction: float = 1.0

    @property
    def model_type(self) -> str:
        return self.settings["model_type"]

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.settings.get("is_encoder_decoder"))

    @property
    def block_count(self) -> int:
        return self.layer_count // self.family.layers_per_block

    def _count_fixed_cache_values(self, layer_index: int) -> int | None:
        """Return None for a layer that is converted. The state of a recurrent layer does not grow with the tokens."""
        settings, layer_types = self.settings, self.settings.get("layer_types")
        has_attention = (
            layer_types[layer_index] not in _RECURRENT_LAYER_TYPES
            if layer_types
            else self.family.has_attention(settings, layer_index)
        )
        return self.family.count_fixed_cache_values(settings, layer_index) if has_attention else 0

    @cached_property
    def converted_layer_indices(self) -> list[int]:
        return [index for index in range(self.layer_count) if self._count_fixed_cache_values(index) is None]

    def is_attention_tensor(self, canonical_name: str, projection: str = "") -> bool:
        """Whether the tensor is in a converted attention module or, if one is given, in its `projection`."""
        modules = map(self.family.get_attention_name, self.converted_layer_indices)
        return canonical_name.startswith(tuple(f"{module}.{projection}".rstrip(".") + "." for module in modules))

    @property
    def attention_kind(self) -> str:
        return "MHA" if self.kv_heads == self.query_heads else "MQA" if self.kv_heads == 1 else "GQA"

    @property
    def has_kv_bias(self) -> bool:
        return bool(self.settings.get(self.family.bias_key))

    @property
    def has_tied_embeddings(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", self.settings.get("tie_word_embeddings")))

    @property
    def projection_parameter_count(self) -> int:
        """Without the output biases, whose size never changes."""
        *qkv_shapes, output_shape = self.projection_shapes.values()
        qkv_count = sum(rows * (columns + self.has_kv_bias) for rows, columns in qkv_shapes)
        return len(self.converted_layer_indices) * (qkv_count + math.prod(output_shape))

    @property
    def _has_query_scalar(self) -> bool:
        return "query_pre_attn_scalar" in self.family.defaults

    @property
    def softmax_scale(self) -> float:
        if self.model_type == "granite":
            return self.settings.get("attention_multiplier", 1.0)
        return (self.settings["query_pre_attn_scalar"] if self._has_query_scalar else self.head_dim) ** -0.5

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """The shape of each projection's weight, by its name in the attention module. The output comes last."""
        query_rows, kv_rows = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        row_counts = [query_rows + 2 * kv_rows] if self.family.fused_layout else [query_rows, kv_rows, kv_rows]
        row_counts[0] += query_rows * self.family.has_query_gate
        names = self.family.qkv_projections
        shapes = {name: (row_count, self.hidden_size) for name, row_count in zip(names, row_counts, strict=True)}
        return shapes | {self.family.output_projection: (self.hidden_size, query_rows)}

    @property
    def cache_layout(self) -> CacheLayout:
        settings, layer_types = self.settings, self.settings.get("layer_types")
        is_disabled = "use_sliding_window" in self.family.defaults and not settings["use_sliding_window"]
        window = None if is_disabled else settings.get(self.family.window_key)
        if layer_types:
            is_sliding = [layer_type in ("sliding_attention", "chunked_attention") for layer_type in layer_types]
        else:
            is_sliding = [self.family.is_sliding_layer(settings, index) for index in range(self.layer_count)]
        counts = map(self._count_fixed_cache_values, range(self.layer_count))
        values = [2 * self.kv_heads * self.head_dim if count is None else count for count in counts]
        return CacheLayout(values, [window if all(pair) else None for pair in zip(is_sliding, values, strict=True)])

    def supports_kv_heads(self, kv_heads: int) -> bool:
        return self.family.set_kv_heads(self.settings, kv_heads) is not None

    def resize_attention(self, kv_heads: int, width_factor: int = 1) -> "Architecture":
        """Return the target architecture. `config` is patched and not regenerated, so it keeps its legacy keys."""
        changes = self.family.set_kv_heads(self.settings, kv_heads)
        assert changes is not None
        if self.family.has_draft_layers:
            changes |= {"num_nextn_predict_layers": 0} | {key: 0 for key in _DRAFT_COUNT_KEYS if key in self.settings}
        head_dim = width_factor * self.head_dim
        if width_factor > 1:
            # llama.cpp ignores query_pre_attn_scalar and uses head_dim, so the two must agree.
            changes |= {"head_dim": head_dim} | ({"query_pre_attn_scalar": head_dim} if self._has_query_scalar else {})
        is_multimodal = self.config["model_type"] in MULTIMODAL_TEXT_TYPES
        config = self.config | ({"text_config": self.config["text_config"] | changes} if is_multimodal else changes)
        target = replace(self, config=config, settings=self.settings | changes, kv_heads=kv_heads, head_dim=head_dim)
        return replace(target, width_factor=width_factor, logit_correction=self.softmax_scale / target.softmax_scale)

    def split_query_gate(self, projection: Any) -> list[Any]:
        """Return Q and the gate, each [heads * head_dim, ...], from a family with `has_query_gate`."""
        blocks = projection.reshape(self.query_heads, 2, -1)
        return [blocks[:, index].reshape(-1, *projection.shape[1:]) for index in range(2)]

    def split_qkv(self, projections: list[Any]) -> list[Any]:
        """Return Q, K and V, each [heads * head_dim, ...], from the stored arrays or tensors, each [rows, ...]."""
        if self.family.has_query_gate:
            return [self.split_query_gate(projections[0])[0], *projections[1:]]
        if not self.family.fused_layout:
            return projections
        (fused,) = projections
        block_count = self.kv_heads if self.family.fused_layout == "grouped" else 1
        query_rows, kv_rows = (heads * self.head_dim // block_count for heads in (self.query_heads, self.kv_heads))
        blocks = fused.reshape(block_count, -1, *fused.shape[1:])
        key_stop = query_rows + kv_rows
        parts = blocks[:, :query_rows], blocks[:, query_rows:key_stop], blocks[:, key_stop:]
        return [part.reshape(-1, *fused.shape[1:]) for part in parts]

    def fuse_qkv(self, parts: list[Any], concatenate: Any, gate: Any = None) -> list[Any]:
        """The inverse of `split_qkv` and `split_query_gate`. `concatenate` is numpy's or torch's."""
        if gate is not None:
            blocks = [part.reshape(self.query_heads, -1) for part in (parts[0], gate)]
            return [concatenate(blocks, 1).reshape(-1, *gate.shape[1:]), *parts[1:]]
        if not self.family.fused_layout:
            return parts
        block_count = self.kv_heads if self.family.fused_layout == "grouped" else 1
        trailing_shape = parts[0].shape[1:]
        blocks = [part.reshape(block_count, -1, *trailing_shape) for part in parts]
        return [concatenate(blocks, 1).reshape(-1, *trailing_shape)]
