"""Parse a Hugging Face config into an Architecture, or explain why the model cannot be converted."""

from typing import Any

from mqa_core.architectures.adapters import ADAPTED_MODEL_TYPES, import_adapter
from mqa_core.architectures.families import FAMILIES, MULTIMODAL_TEXT_TYPES
from mqa_core.architectures.family import Config
from mqa_core.architectures.spec import Architecture
from mqa_core.architectures.t5 import ENCODER_DECODER_TYPES
from mqa_core.checkpoint.source import Source
from mqa_core.errors import InputError

_KEY_ALIASES = {
    "d_kv": "head_dim",
    "d_ff": "intermediate_size",
    "d_model": "hidden_size",
    "num_decoder_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "tie_embedding": "tie_word_embeddings",
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _get_unsupported_reason(config: Config) -> str | None:
    model_type = str(config.get("model_type"))
    if config.get("quantization_config") or config.get("quantization"):
        return "it is quantized. Convert the unquantized model first, and quantize after"
    if model_type in ENCODER_DECODER_TYPES:
        classes = [name for name in config.get("architectures") or () if name.startswith(("T5", "MT5"))]
        is_generative = not classes or classes[0].endswith(("ConditionalGeneration", "LMHeadModel"))
        return None if is_generative else f"{classes[0]} does not generate text, so it has no cache"
    if config.get("is_encoder_decoder") or config.get("add_cross_attention") or model_type in ("bart", "whisper"):
        return "it is an encoder-decoder, and of those only T5, Flan-T5 and mT5 have a class with fewer KV heads"
    if config.get("alibi") or model_type in ("bloom", "mpt"):
        return "it uses ALiBi positions, which no stock class with fewer KV heads reproduces"
    if config.get("kv_lora_rank"):
        return "it uses latent attention, whose cache has no KV heads to merge"
    supported = sorted([*FAMILIES, *MULTIMODAL_TEXT_TYPES, *ADAPTED_MODEL_TYPES])
    if model_type in supported:
        return None
    if config.get("auto_map"):
        return f"its architecture {model_type!r} needs remote code, which is never run"
    return f"its architecture {model_type!r} is not supported. Supported: {', '.join(supported)}"


def _get_text_config(config: Config) -> Config:
    if config["model_type"] in MULTIMODAL_TEXT_TYPES:
        return (config.get("text_config") or {}) | {"model_type": MULTIMODAL_TEXT_TYPES[config["model_type"]]}
    return config


def _adapt_config(source: Source, model_type: str) -> Config:
    try:
        return import_adapter(model_type).adapt_config(source.config)
    except InputError as error:
        raise InputError(f"{source.name} cannot be converted: {error}.") from None
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{source.config_path} has a missing or invalid setting: {error}") from None


def parse_architecture(source: Source) -> Architecture:
    config, path = source.config, source.config_path
    if reason := _get_unsupported_reason(config):
        raise InputError(f"{source.name} cannot be converted: {reason}.")
    adapted_from = config["model_type"] if config["model_type"] in ADAPTED_MODEL_TYPES else None
    if adapted_from:
        config = _adapt_config(source, adapted_from)
    text_config = _get_text_config(config)
    family = FAMILIES[text_config["model_type"]]
    aliased = {key: text_config[alias] for alias, key in _KEY_ALIASES.items() if alias in text_config}
    settings = {**family.defaults, **text_config, **aliased}

    def parse_size(key: str, value: Any = None, default: Any = None) -> int:
        value = next((candidate for candidate in (value, settings.get(key)) if candidate is not None), default)
        if type(value) is not int or value < 1:
            raise InputError(f"{key} in {path} must be a positive integer, not {value!r}.")
        return value

    hidden_size, query_heads = parse_size("hidden_size"), parse_size("num_attention_heads")
    declared_kv_heads = family.get_kv_heads(settings)
    kv_heads = parse_size("num_key_value_heads", query_heads if declared_kv_heads is None else declared_kv_heads)
    if query_heads % kv_heads:
        raise InputError(f"{path} has {kv_heads} KV heads, which do not divide its {query_heads} heads.")
    head_dim = parse_size("head_dim", default=hidden_size // query_heads)
    layer_count = parse_size("num_hidden_layers")
    for key in ("max_position_embeddings", family.window_key):
        if settings.get(key):
            parse_size(key)
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(settings.get(key), dict | None):
            raise InputError(f"{key} in {path} must be an object, not {settings[key]!r}.")
    layer_types = settings.get("layer_types")
    if layer_types is not None and not (isinstance(layer_types, list) and len(layer_types) == layer_count):
        raise InputError(f"layer_types in {path} must list its {layer_count} layers.")
    layer_count *= family.layers_per_block
    architecture = Architecture(
        family, config, settings, adapted_from, layer_count, hidden_size, query_heads, kv_heads, head_dim
    )
    reason = family.get_unsupported_reason(settings)
    if reason or not architecture.converted_layer_indices:
        raise InputError(f"{source.name} cannot be converted: {reason or 'it has no attention layer to convert'}.")
    return architecture
