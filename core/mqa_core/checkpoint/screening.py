"""Screen a checkpoint without importing torch, which would take longer than mean pooling itself.

A checkpoint that fails the screen is not necessarily invalid: transformers then decides.
"""

import re
from collections.abc import Iterator
from typing import Any

from mqa_core.architectures.sizes import EXPERT_COUNT_KEYS
from mqa_core.architectures.spec import Architecture
from mqa_core.architectures.wide_heads import get_rope_type, list_rope_parameters
from mqa_core.checkpoint.companions import read_companion_json
from mqa_core.checkpoint.file_names import GENERATION_CONFIG_FILE
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.errors import InputError

_CONFIG_TYPES: dict[str, Any] = {
    "_eps": float,
    "_epsilon": float,
    "_range": float,
    "_dropout": int | float | None,
    "_theta": int | float,
    "_size": int | None,
    "_layers": int | list | None,
    "_window": int | bool | None,
    "_bias": bool,
    "_cache": bool,
    "word_embeddings": bool,
    "position_embeddings": int,
    "_token_id": int | list | None,
}
_CONFIG_VALUES = {
    ("hidden_act", "hidden_activation", "activation_function"): (
        "silu",
        "gelu",
        "gelu_new",
        "gelu_fast",
        "gelu_pytorch_tanh",
        "relu",
        "relu2",
        "xielu",
    ),
    ("dtype", "torch_dtype"): ("float32", "float16", "bfloat16"),
    ("attn_implementation", "_attn_implementation"): ("eager",),
}
_ROPE_PARAMETERS = {
    "default": (),
    "proportional": (),
    **dict.fromkeys(("linear", "dynamic", "yarn"), ("factor",)),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_GENERATION_KEYS = {
    *("_from_model_config", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache"),
    *("do_sample", "temperature", "top_p", "top_k", "repetition_penalty", "max_length"),
    *("output_attentions", "output_hidden_states", "cache_implementation"),
}
_MLP_SIZE_KEYS = ("n_inner", "ffn_hidden_size", "intermediate_size")
_EXPERT_SIZE_KEYS = (
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    *EXPERT_COUNT_KEYS,
)
_MLP_INPUT_MODULES = ("gate_proj", "up_proj", "gate_up_proj", "fc1", "c_fc", "dense_h_to_4h")
_MLP_OUTPUT_MODULES = ("down_proj", "fc2", "c_proj", "dense_4h_to_h")
_OBSOLETE_BUFFER = re.compile(r"attn\.bias|.*\.(inv_freq|masked_bias)")


def _check_config(checkpoint: Checkpoint) -> Iterator[bool]:
    architecture, settings = checkpoint.architecture, checkpoint.architecture.settings
    for key, value in (checkpoint.source.config | settings).items():
        yield all(isinstance(value, expected) for suffix, expected in _CONFIG_TYPES.items() if key.endswith(suffix))
        yield all(value is None or value in values for keys, values in _CONFIG_VALUES.items() if key in keys)
    for parameters in list_rope_parameters(settings):
        required = _ROPE_PARAMETERS[get_rope_type(parameters)]
        yield all(isinstance(parameters[key], int | float) for key in required)
        yield isinstance(parameters.get("rope_theta", 1), int | float)
    if (layer_types := settings.get("layer_types")) is not None:
        yield set(layer_types) <= {"full_attention", "sliding_attention"}
    yield architecture.hidden_size % architecture.query_heads == 0
    yield abs(settings.get("pad_token_id") or 0) < settings["vocab_size"]


def _check_layer(architecture: Architecture, shapes: dict[str, tuple[int, ...]]) -> Iterator[bool]:
    """`shapes` are those of one layer's tensors, by relative name."""
    settings, family, hidden_size = architecture.settings, architecture.family, architecture.hidden_size
    inner_size = next(filter(None, map(settings.get, _MLP_SIZE_KEYS)), 4 * hidden_size)
    expert_sizes = set(filter(None, map(settings.get, _EXPERT_SIZE_KEYS)))
    inner_sizes = {inner_size, *expert_sizes}
    head_counts = (1, architecture.query_heads, architecture.kv_heads)
    head_sizes = {*head_counts, *(count * architecture.head_dim for count in head_counts)}
    for projection in family.qkv_projections:
        yield (f"{family.attention}.{projection}.bias" in shapes) == architecture.has_kv_bias
    for name, shape in shapes.items():
        module, _, parameter = name.rpartition(".")
        if name.startswith(f"{family.attention}."):
            yield module.rpartition(".")[2] in architecture.projection_shapes or set(shape) <= head_sizes
        elif parameter == "bias":
            yield shape == shapes[f"{module}.weight"][:1]
        elif "." not in module and parameter == "weight":
            yield shape == (hidden_size,)
        elif module.removeprefix("mlp.") in _MLP_INPUT_MODULES:
            yield shape == ((2 if module == "mlp.gate_up_proj" else 1) * inner_size, hidden_size)
        elif module.removeprefix("mlp.") in _MLP_OUTPUT_MODULES:
            yield shape == (hidden_size, inner_size)
        else:
            yield set(shape) <= {1, hidden_size, *inner_sizes, *(2 * size for size in inner_sizes)}


def _check_tensors(checkpoint: Checkpoint) -> Iterator[bool]:
    architecture, family = checkpoint.architecture, checkpoint.architecture.family
    yield len(architecture.converted_layer_indices) == architecture.layer_count
    for name in family.tied_weights:
        shape = checkpoint.tensors[checkpoint.resolve_tied_name(name)].shape
        yield shape == (architecture.settings["vocab_size"], architecture.hidden_size)
    if architecture.model_type != "olmo":  # Its norms have no weights.
        yield checkpoint.tensors[f"{family.base_model}.{family.final_norm}.weight"].shape == (architecture.hidden_size,)
    first, *others = (
        {name: tensor.shape for name, tensor in tensors.items() if not _OBSOLETE_BUFFER.fullmatch(name)}
        for tensors in map(checkpoint.get_module_tensors, map(family.get_layer_name, range(architecture.layer_count)))
    )
    yield all(shapes == first for shapes in others)
    yield from _check_layer(architecture, first)


def is_conventional(checkpoint: Checkpoint) -> bool:
    """Whether the config, tensors and JSON files all have forms that transformers is known to load."""
    try:
        generation_config = read_companion_json(checkpoint.source.directory).get(GENERATION_CONFIG_FILE, {})
        return (
            generation_config.keys() <= _GENERATION_KEYS
            and all(_check_config(checkpoint))
            and all(_check_tensors(checkpoint))
        )
    except (InputError, LookupError, TypeError, AttributeError):
        return False
