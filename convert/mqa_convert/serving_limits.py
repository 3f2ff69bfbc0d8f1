"""The restrictions of serving engines on a converted model. docs/serving.md shows this table, and gives the sources."""

from collections.abc import Callable
from typing import NamedTuple

from mqa_core.architectures.family import GELU_ACTIVATIONS
from mqa_core.architectures.spec import Architecture
from mqa_core.architectures.t5 import T5_MODEL_TYPE

_FLASHINFER_HEAD_DIMS = (64, 128, 256, 512)
_COMMON_PARALLEL_SIZES = (2, 4, 8)


class EngineLimit(NamedTuple):
    model_types: tuple[str, ...]
    engine: str
    description: str
    applies_to: Callable[[Architecture], bool] = lambda _: True


def _has_other_activation(key: str, *supported: str) -> Callable[[Architecture], bool]:
    return lambda target: target.settings.get(key, supported[0]) not in supported


def _has_other_mlp_size(key: str) -> Callable[[Architecture], bool]:
    return lambda target: target.settings.get(key) not in (None, 4 * target.hidden_size)


def _has_fewer_kv_heads(target: Architecture) -> bool:
    return target.kv_heads < target.query_heads


_ALWAYS_GELU = "silently runs any other activation as GELU"
_FIXED_MLP = "cannot load an MLP of other than four times the width"
_IGNORED_COUNT, _FULL_KEY_NORM = "ignores the KV-head count", "expects the key norm at full size"

ENGINE_LIMITS = (
    EngineLimit(
        ("falcon",), "llama.cpp", "cannot load biases, and takes no rotary settings", lambda target: target.has_kv_bias
    ),
    EngineLimit(
        ("falcon",),
        "vLLM",
        _ALWAYS_GELU,
        _has_other_activation("activation", *GELU_ACTIVATIONS),
    ),
    EngineLimit(("falcon",), "vLLM", _FIXED_MLP, _has_other_mlp_size("ffn_hidden_size")),
    EngineLimit(
        ("gpt_bigcode",), "llama.cpp", _ALWAYS_GELU, _has_other_activation("activation_function", *GELU_ACTIVATIONS)
    ),
    EngineLimit(("gpt_bigcode",), "llama.cpp", _FIXED_MLP, _has_other_mlp_size("n_inner")),
    EngineLimit(("helium",), "llama.cpp", "does not register the class"),
    EngineLimit((T5_MODEL_TYPE,), "every engine", "lacks the class, which only transformers loads"),
    EngineLimit(
        ("nemotron",),
        "llama.cpp",
        "silently runs any other activation as squared ReLU",
        _has_other_activation("hidden_act", "relu2"),
    ),
    EngineLimit(("olmo", "phi"), "SGLang", _IGNORED_COUNT, _has_fewer_kv_heads),
    EngineLimit(
        ("olmo2", "olmo3", "olmoe"),
        "vLLM",
        "cannot replicate more than one KV head under tensor parallelism",
        lambda target: 1 < target.kv_heads < max(_COMMON_PARALLEL_SIZES),
    ),
    EngineLimit(("olmoe",), "llama.cpp", _FULL_KEY_NORM, _has_fewer_kv_heads),
    EngineLimit(("olmoe",), "SGLang", _FULL_KEY_NORM, _has_fewer_kv_heads),
    EngineLimit(("phi",), "llama.cpp", _IGNORED_COUNT, _has_fewer_kv_heads),
    EngineLimit(("starcoder2",), "llama.cpp", _ALWAYS_GELU, _has_other_activation("hidden_act", *GELU_ACTIVATIONS)),
)


def list_serving_limits(target: Architecture) -> list[str]:
    kv_heads, limits = target.kv_heads, []
    sizes = [size for size in _COMMON_PARALLEL_SIZES if target.query_heads % size == 0 and kv_heads % size]
    if replicating := [str(size) for size in sizes if size % kv_heads == 0]:
        limits.append(f"tensor parallelism of {', '.join(replicating)} replicates KV heads")
    if refused := [str(size) for size in sizes if size % kv_heads]:
        limits.append(f"vLLM refuses tensor parallelism of {', '.join(refused)}")
    if target.width_factor > 1 and target.head_dim not in _FLASHINFER_HEAD_DIMS:
        limits.append(f"FlashInfer has no kernel for heads of size {target.head_dim}")
    return limits + [
        f"for {target.model_type}, {limit.engine} {limit.description}"
        for limit in ENGINE_LIMITS
        if target.model_type in limit.model_types and limit.applies_to(target)
    ]
