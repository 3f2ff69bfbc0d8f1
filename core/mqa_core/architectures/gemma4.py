"""Gemma 4. Its sliding layers are converted. Its global layers use one tensor as keys and values, and are kept."""

from mqa_core.architectures.family import Config

_GLOBAL_LAYER_PERIOD = 6


def is_sliding_layer(config: Config, index: int) -> bool:
    if index == config["num_hidden_layers"] - 1:  # transformers enforces this.
        return False
    layer_types = config.get("layer_types")
    return layer_types[index] == "sliding_attention" if layer_types else bool((index + 1) % _GLOBAL_LAYER_PERIOD)


def _get_global_settings(config: Config, index: int) -> Config:
    settings = {key: config[key] for key in ("num_key_value_heads", "head_dim")}
    if "per_layer_config" in config:
        return settings | {int(key): value for key, value in config["per_layer_config"].items()}.get(index, {})
    kv_heads = config.get("num_global_key_value_heads") or config["num_key_value_heads"]
    return {"num_key_value_heads": kv_heads, "head_dim": config.get("global_head_dim", 512)}


def count_fixed_cache_values(config: Config, index: int) -> int | None:
    if is_sliding_layer(config, index):
        return None
    settings = _get_global_settings(config, index)
    return 2 * settings["num_key_value_heads"] * settings["head_dim"]


def set_kv_heads(config: Config, count: int) -> Config:
    """A global layer that inherited num_key_value_heads gets its old count explicitly."""
    indices = [index for index in range(config["num_hidden_layers"]) if not is_sliding_layer(config, index)]
    settings = {str(index): _get_global_settings(config, index) for index in indices}
    if "per_layer_config" in config:
        return {"num_key_value_heads": count, "per_layer_config": settings}
    return {
        "num_key_value_heads": count,
        "num_global_key_value_heads": settings[str(indices[0])]["num_key_value_heads"],
    }


def get_unsupported_reason(config: Config) -> str | None:
    if config.get("num_kv_shared_layers") or config.get("hidden_size_per_layer_input", 256):
        return "its layers share KV caches or have their own embeddings, so they cannot be fitted one at a time"
    if not config.get("attention_k_eq_v"):
        return "without attention_k_eq_v, num_key_value_heads also applies to its global layers, whose heads are larger"
    if any(is_sliding_layer(config, int(key)) for key in config.get("per_layer_config") or ()):
        return "per_layer_config gives its sliding layers different settings"
    return None
