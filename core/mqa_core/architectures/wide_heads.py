"""Which models can have a head_dim larger than their own. docs/serving.md gives the sources."""

from mqa_core.architectures.family import Config

MAX_HEAD_DIM = 256  # The limit of FlashAttention 2.
# transformers, vLLM, SGLang and llama.cpp all read head_dim from the configs of these.
WIDE_HEAD_MODEL_TYPES = (
    "apertus",
    "arcee",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "qwen3",
    "qwen3_moe",
)
# Each scales a frequency by its value alone, so a head that is m times wider keeps frequency j at index m * j.
_ROPE_TYPES = ("default", "linear", "llama3")


def list_rope_parameters(settings: Config) -> list[Config]:
    """Return the RoPE parameters of each layer type."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def get_rope_type(parameters: Config) -> str:
    return str(parameters.get("rope_type", parameters.get("type", "default")))


def get_fixed_head_dim_reason(settings: Config) -> str | None:
    """Return why the model must keep its head_dim, or None if it need not."""
    if settings["model_type"] not in WIDE_HEAD_MODEL_TYPES:
        return (
            f"transformers, vLLM, SGLang and llama.cpp do not all serve {settings['model_type']} with another head_dim "
            f"and its own frequencies. They do for {', '.join(WIDE_HEAD_MODEL_TYPES)}"
        )
    for parameters in list_rope_parameters(settings):
        if (rope_type := get_rope_type(parameters)) not in _ROPE_TYPES:
            return f"its {rope_type} RoPE scaling depends on head_dim"
        if (parameters.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1) != 1:
            return "it has a partial_rotary_factor, on which the engines disagree"
    return None
