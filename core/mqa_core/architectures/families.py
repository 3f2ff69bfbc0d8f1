"""The supported model families."""

from dataclasses import replace
from typing import Any

from mqa_core.architectures import gemma4
from mqa_core.architectures.family import Config, Family
from mqa_core.architectures.t5 import T5_FAMILY, T5_MODEL_TYPE


def _get_bigcode_heads(config: Config) -> Any:
    return 1 if config["multi_query"] else None


def _set_bigcode_heads(config: Config, count: int) -> Config | None:
    return {"multi_query": True, "num_key_value_heads": 1} if count == 1 else None


def _get_falcon_heads(config: Config) -> Any:
    return config.get("num_kv_heads") if config.get("new_decoder_architecture") else _get_bigcode_heads(config)


def _set_falcon_heads(config: Config, count: int) -> Config | None:
    heads = {"num_kv_heads": count, "num_key_value_heads": count}
    if config.get("new_decoder_architecture"):
        return heads
    if count == 1:
        return heads | {"multi_query": True}
    # Only the new decoder layer has groups, and it runs attention and the MLP in parallel.
    new_decoder = {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}
    return heads | new_decoder if config["parallel_attn"] else None


def _is_smollm3_sliding_layer(config: Config, index: int) -> bool:
    uses_rope = config.get("no_rope_layers")
    return not (uses_rope[index] if uses_rope else (index + 1) % config.get("no_rope_layer_interval", 4))


def _is_cohere2_moe_sliding_layer(config: Config, index: int) -> bool:
    dense_count = config.get("first_k_dense_replace", 0)
    if index < dense_count:
        return bool((index + 1) % config.get("prefix_dense_sliding_window_pattern", 1))
    return bool((index - dense_count + 1) % config.get("sliding_window_pattern", 4))


def _is_llama4_chunked_layer(config: Config, index: int) -> bool:
    return not _is_smollm3_sliding_layer(config, index)


def _has_qwen_attention(config: Config, index: int) -> bool:
    return (index + 1) % config.get("full_attention_interval", 4) == 0


def _has_lfm2_attention(config: Config, index: int) -> bool:
    return config.get("full_attn_idxs") is None or index in config["full_attn_idxs"]


def _with_defaults(family: Family, kv_heads: int | None = None, **defaults: Any) -> Family:
    head_defaults = {"num_key_value_heads": kv_heads} if kv_heads else {}
    return replace(family, defaults={**family.defaults, **head_defaults, **defaults})


def _with_window(family: Family, period: int, window: int = 4096, period_key: str = "") -> Family:
    """Every `period`-th layer has full attention, unless the config's `period_key` gives another period."""

    def is_sliding_layer(config: Config, index: int) -> bool:
        pattern = config.get(period_key) or period
        return bool((index + 1) % (len(pattern) if isinstance(pattern, str) else pattern))

    return _with_defaults(replace(family, is_sliding_layer=is_sliding_layer), sliding_window=window)


_LLAMA = Family()
_TIED = _with_defaults(_LLAMA, tie_word_embeddings=True)
_OUTPUT_NORM = Family(has_output_norm=True)
_GEMMA2 = _with_defaults(replace(_TIED, has_output_norm=True, norm_weight_offset=1), query_pre_attn_scalar=256)
_PER_HEAD_NORMS = Family(per_query_head_tensors=("q_norm.weight",), per_kv_head_tensors=("k_norm.weight",))
_QWEN = Family(
    defaults={"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28},
    is_sliding_layer=lambda config, index: index >= config["max_window_layers"],
)
_DRAFTING = Family(has_draft_layers=True)
_QWEN_HYBRID = Family(
    has_query_gate=True,
    norm_weight_offset=1,
    has_draft_layers=True,
    has_attention=_has_qwen_attention,
    is_sliding_layer=lambda config, index: False,
    defaults={"head_dim": 256},
)
_PERIOD_KEY = "sliding_window_pattern"

FAMILIES = {
    "apertus": _LLAMA,
    "arcee": _LLAMA,
    "cohere": _with_defaults(_PER_HEAD_NORMS, tie_word_embeddings=True),
    "cohere2": _with_window(_TIED, 4, period_key=_PERIOD_KEY),
    "cohere2_moe": _with_defaults(
        replace(_TIED, is_sliding_layer=_is_cohere2_moe_sliding_layer), head_dim=128, sliding_window=4096
    ),
    "ernie4_5": _with_defaults(replace(_TIED, bias_key="use_bias"), 2, head_dim=128),
    "ernie4_5_moe": _with_defaults(replace(_DRAFTING, bias_key="use_bias"), 4, tie_word_embeddings=True),
    "exaone_moe": _with_defaults(_with_window(_DRAFTING, 4, period_key=_PERIOD_KEY), 32),
    "exaone4": _with_defaults(_with_window(_OUTPUT_NORM, 4, period_key=_PERIOD_KEY), 32),
    "falcon": Family(
        base_model="transformer",
        embedding="word_embeddings",
        layers="h",
        final_norm="ln_f",
        attention="self_attention",
        qkv_projections=("query_key_value",),
        output_projection="dense",
        fused_layout="grouped",
        layers_return_tuples=True,
        bias_key="bias",
        defaults={"multi_query": True, "parallel_attn": True, "tie_word_embeddings": True},
        get_kv_heads=_get_falcon_heads,
        set_kv_heads=_set_falcon_heads,
    ),
    "flex_olmo": replace(_PER_HEAD_NORMS, has_output_norm=True),
    "gemma": _with_defaults(_TIED, 16, head_dim=256),
    "gemma2": _with_defaults(_with_window(_GEMMA2, 2), 4, head_dim=256),
    "gemma3_text": _with_defaults(
        _with_window(_GEMMA2, 6, period_key=_PERIOD_KEY),
        4,
        head_dim=256,
        num_attention_heads=8,
        max_position_embeddings=131072,
        vocab_size=262208,
    ),
    "gemma4_text": Family(
        has_output_norm=True,
        defaults={"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512, "tie_word_embeddings": True},
        set_kv_heads=gemma4.set_kv_heads,
        is_sliding_layer=gemma4.is_sliding_layer,
        count_fixed_cache_values=gemma4.count_fixed_cache_values,
        get_unsupported_reason=gemma4.get_unsupported_reason,
    ),
    "glm": _with_defaults(_LLAMA, 2, head_dim=128, attention_bias=True),
    "glm4": _with_defaults(_OUTPUT_NORM, 2, head_dim=128, attention_bias=True),
    "glm4_moe": _with_defaults(_DRAFTING, 8),
    "gpt_bigcode": Family(
        base_model="transformer",
        embedding="wte",
        layers="h",
        final_norm="ln_f",
        attention="attn",
        qkv_projections=("c_attn",),
        output_projection="c_proj",
        fused_layout="grouped",
        defaults={"multi_query": True, "attention_bias": True, "tie_word_embeddings": True},
        get_kv_heads=_get_bigcode_heads,
        set_kv_heads=_set_bigcode_heads,
    ),
    "gpt_oss": _with_defaults(
        _with_window(Family(per_query_head_tensors=("sinks",)), 2, window=128), 8, head_dim=64, attention_bias=True
    ),
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoehybrid": Family(has_attention=lambda config, index: False),
    "granitemoeshared": _LLAMA,
    "helium": _with_defaults(_LLAMA, 20, head_dim=128),
    "hunyuan_v1_dense": _LLAMA,
    "hunyuan_v1_moe": _LLAMA,
    "lfm2": Family(
        final_norm="embedding_norm",
        output_projection="out_proj",
        defaults={"num_key_value_heads": 8, "tie_word_embeddings": True},
        has_attention=_has_lfm2_attention,
        is_sliding_layer=lambda config, index: False,
    ),
    "llama": _LLAMA,
    "llama4_text": Family(
        defaults={"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192},
        is_sliding_layer=_is_llama4_chunked_layer,
        window_key="attention_chunk_size",
    ),
    "minimax_m2": _with_defaults(_PER_HEAD_NORMS, 8, head_dim=128),
    "ministral": _with_defaults(_LLAMA, 8, sliding_window=4096),
    "ministral3": _with_defaults(_LLAMA, 8, head_dim=128),
    "mistral": _with_defaults(_LLAMA, 8, sliding_window=4096),
    "mixtral": _with_defaults(_LLAMA, 8),
    T5_MODEL_TYPE: T5_FAMILY,
    "nemotron": _LLAMA,
    "olmo": _LLAMA,
    "olmo2": replace(_PER_HEAD_NORMS, has_output_norm=True),
    "olmo3": _with_window(replace(_PER_HEAD_NORMS, has_output_norm=True), 4),
    "olmoe": _PER_HEAD_NORMS,
    "phi": Family(final_norm="final_layernorm", output_projection="dense", defaults={"attention_bias": True}),
    "phi3": Family(qkv_projections=("qkv_proj",), fused_layout="stacked"),
    "phimoe": _with_defaults(_LLAMA, 8),
    "qwen2": _with_defaults(_QWEN, 32, attention_bias=True),
    "qwen2_moe": Family(
        bias_key="qkv_bias",
        defaults={**_QWEN.defaults, "num_key_value_heads": 16, "qkv_bias": True},
        is_sliding_layer=lambda config, index: index % 2 == 0 and index < config["max_window_layers"],
    ),
    "qwen3": _with_defaults(_QWEN, 32, head_dim=128),
    "qwen3_5_moe_text": _with_defaults(_QWEN_HYBRID, 2),
    "qwen3_5_text": _with_defaults(_QWEN_HYBRID, 4),
    "qwen3_moe": _with_defaults(_LLAMA, 4, sliding_window=4096, use_sliding_window=False),
    "qwen3_next": _with_defaults(_QWEN_HYBRID, 2),
    "seed_oss": _with_defaults(_LLAMA, 8, head_dim=128, attention_bias=True),
    "smollm3": _with_defaults(replace(_TIED, is_sliding_layer=_is_smollm3_sliding_layer), 4, use_sliding_window=False),
    "stablelm": Family(
        per_query_head_tensors=("q_layernorm.norms.{}.weight",),
        per_kv_head_tensors=("k_layernorm.norms.{}.weight",),
        bias_key="use_qkv_bias",
        defaults={"num_key_value_heads": 32},
    ),
    "starcoder2": _with_defaults(replace(_TIED, bias_key="use_bias"), 2, use_bias=True),
    "vaultgemma": _with_defaults(_with_window(_TIED, 2), 4, head_dim=256, query_pre_attn_scalar=256),
}
# Multimodal classes that AutoModelForCausalLM loads, and the family of their text model.
MULTIMODAL_TEXT_TYPES = {name: f"{name}_text" for name in ("gemma3", "gemma4", "llama4", "qwen3_5", "qwen3_5_moe")}
