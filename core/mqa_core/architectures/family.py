"""The description of a model family: where it keeps its attention tensors. The solvers never see these names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Config = dict[str, Any]
LM_HEAD_WEIGHT = "lm_head.weight"
GELU_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")  # They differ by less than 0.001.


def _get_kv_heads(config: Config) -> Any:
    return config.get("num_key_value_heads")


def _set_kv_heads(config: Config, count: int) -> Config | None:
    return {"num_key_value_heads": count}


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. RoPE pairing, masks and scaling are read from the running model."""

    base_model: str = "model"
    other_top_level_modules: tuple[str, ...] = ("lm_head",)
    # Relative to the base model:
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    # Relative to a layer:
    attention: str = "self_attn"
    # Relative to the attention module:
    qkv_projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output_projection: str = "o_proj"
    # The row order of a fused projection: all Q, all K, all V ("stacked"), or Q, K, V of each KV head ("grouped").
    fused_layout: Literal["stacked", "grouped"] | None = None
    # Whether each head's rows of the Q projection are followed by those of a gate on its output channels.
    has_query_gate: bool = False
    norm_weight_offset: int = 0  # Added to the weight of a Q or K norm to give its gain.
    # Other tensors with an entry for each head. A name with {} is one tensor for each head.
    per_query_head_tensors: tuple[str, ...] = ()
    per_kv_head_tensors: tuple[str, ...] = ()
    # Whether the attention output is normalized before it is added to the residual stream.
    has_output_norm: bool = False
    layers_return_tuples: bool = False
    # The fit's layers in each block of the config. Each has at most one attention module.
    layers_per_block: int = 1
    # Whether checkpoints have multi-token-prediction layers after the model's own. A conversion leaves them out.
    has_draft_layers: bool = False
    # The config key that enables Q, K and V biases, and the values that transformers assumes for missing keys.
    bias_key: str = "attention_bias"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    get_kv_heads: Callable[[Config], Any] = _get_kv_heads
    # Returns the config changes for a KV-head count, or None if the class does not support that count.
    set_kv_heads: Callable[[Config, int], Config | None] = _set_kv_heads
    # Whether a layer index uses the sliding window, in a config that has a window but no layer_types.
    is_sliding_layer: Callable[[Config, int], bool] = lambda config, index: True
    window_key: str = "sliding_window"
    # Whether a layer index has attention, in a config that has no layer_types.
    has_attention: Callable[[Config, int], bool] = lambda config, index: True
    # The cached values per token of an attention layer that keeps its heads, or None if the layer is converted.
    count_fixed_cache_values: Callable[[Config, int], int | None] = lambda config, index: None
    # Returns why a config of this family cannot be converted, or None.
    get_unsupported_reason: Callable[[Config], str | None] = lambda config: None
    # For a class that transformers lacks: the file in mqa_core.modeling that each output gets, and its classes.
    code_file: str | None = None
    auto_map: Mapping[str, str] = field(default_factory=dict)

    @property
    def embedding_weight(self) -> str:
        return f"{self.base_model}.{self.embedding}.weight"

    @property
    def tied_weights(self) -> tuple[str, ...]:
        return self.embedding_weight, LM_HEAD_WEIGHT

    def get_layer_name(self, layer_index: int) -> str:
        return f"{self.base_model}.{self.layers}.{layer_index}"

    def get_relative_attention_name(self, layer_index: int) -> str:
        return self.attention

    def get_attention_name(self, layer_index: int) -> str:
        return f"{self.get_layer_name(layer_index)}.{self.get_relative_attention_name(layer_index)}"

    def is_cross_attention(self, layer_index: int) -> bool:
        return False
