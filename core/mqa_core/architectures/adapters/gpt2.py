"""GPT-2 as gpt_bigcode."""

from functools import partial

import numpy as np

from mqa_core.architectures.adapters.base import Tensors, create_config, rename_tensors, transform_tensor
from mqa_core.architectures.family import Config
from mqa_core.checkpoint.safetensors_io import create_lazy_tensor

_DEFAULTS = {
    "n_positions": 1024,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
    "resid_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "attn_pdrop": 0.1,
}
_LAYER_MODULES = ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def adapt_config(old: Config) -> Config:
    settings = {key: old[key] for key in ("n_embd", "n_head", "n_layer")}
    settings |= {key: old.get(key, default) for key, default in _DEFAULTS.items()}
    return create_config(old, "gpt_bigcode", "GPTBigCodeForCausalLM", multi_query=False, **settings)


def _interleave_heads(rows: np.ndarray, heads: int, divisor: int) -> np.ndarray:
    query, key, value = rows.reshape(3, heads, -1)
    return np.concatenate([(query / divisor).astype(rows.dtype), key, value], 1)


def adapt_tensors(old: Tensors, source: Config) -> Tensors:
    modules = ["wte", "wpe", "ln_f", *(f"h.{{}}.{module}" for module in _LAYER_MODULES)]
    new = rename_tensors(old, {module: f"transformer.{module}" for module in modules} | {"lm_head": "lm_head"})
    for name, tensor in new.items():
        if ".c_" in name and name.endswith(".weight"):  # GPT-2 stores these as (in, out).
            new[name] = create_lazy_tensor(tensor, tensor.shape[::-1], lambda tensor=tensor: tensor.load_array().T)  # type: ignore[misc]
        if ".c_attn." in name:
            divisor = int(name.split(".")[2]) + 1 if source.get("scale_attn_by_inverse_layer_idx") else 1
            new[name] = transform_tensor(new[name], partial(_interleave_heads, heads=source["n_head"], divisor=divisor))
    return new
