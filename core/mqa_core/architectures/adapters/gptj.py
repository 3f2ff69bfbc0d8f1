"""GPT-J as Phi, the one class with a parallel block, partial rotary positions and a bias on its output head."""

from functools import partial

import numpy as np

from mqa_core.architectures.adapters.base import Tensors, create_config, rename_tensors, transform_tensor
from mqa_core.architectures.family import Config
from mqa_core.checkpoint.safetensors_io import create_lazy_tensor

_MODULES = {
    "wte": "model.embed_tokens",
    "ln_f": "model.final_layernorm",
    "lm_head": "lm_head",
    "h.{}.ln_1": "model.layers.{}.input_layernorm",
    "h.{}.attn.q_proj": "model.layers.{}.self_attn.q_proj",
    "h.{}.attn.k_proj": "model.layers.{}.self_attn.k_proj",
    "h.{}.attn.v_proj": "model.layers.{}.self_attn.v_proj",
    "h.{}.attn.out_proj": "model.layers.{}.self_attn.dense",
    "h.{}.mlp.fc_in": "model.layers.{}.mlp.fc1",
    "h.{}.mlp.fc_out": "model.layers.{}.mlp.fc2",
}


def _get_rotary_channel_count(old: Config) -> int:
    return old.get("rotary_dim", 64) or old["n_embd"] // old["n_head"]


def adapt_config(old: Config) -> Config:
    rotary_fraction = _get_rotary_channel_count(old) / (old["n_embd"] // old["n_head"])
    return create_config(
        old,
        "phi",
        "PhiForCausalLM",
        hidden_size=old["n_embd"],
        num_attention_heads=old["n_head"],
        num_key_value_heads=old["n_head"],
        num_hidden_layers=old["n_layer"],
        intermediate_size=old.get("n_inner") or 4 * old["n_embd"],
        max_position_embeddings=old.get("n_positions", 2048),
        hidden_act=old.get("activation_function", "gelu_new"),
        layer_norm_eps=old.get("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=old.get("tie_word_embeddings", False),
        partial_rotary_factor=rotary_fraction,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": rotary_fraction},
    )


def _deinterleave_rotary_channels(rows: np.ndarray, heads: int, rotary: int) -> np.ndarray:
    rows = rows.reshape(heads, -1, rows.shape[1])
    return np.concatenate([rows[:, :rotary:2], rows[:, 1:rotary:2], rows[:, rotary:]], 1)


def adapt_tensors(old: Tensors, source: Config) -> Tensors:
    new = rename_tensors(old, _MODULES)
    deinterleave = partial(
        _deinterleave_rotary_channels, heads=source["n_head"], rotary=_get_rotary_channel_count(source)
    )
    for name, tensor in list(new.items()):
        if ".self_attn." in name:
            new[name.replace(".weight", ".bias")] = create_lazy_tensor(
                tensor, tensor.shape[:1], partial(np.zeros, tensor.shape[0])
            )
        if ".q_proj." in name or ".k_proj." in name:
            new[name] = transform_tensor(tensor, deinterleave)
    return new
