"""GPT-NeoX and Pythia, as the class whose activation the engines do not replace.

With attention and the MLP in parallel, that is Falcon for GELU, and otherwise Phi, whose KV-head count fewer engines
read. In sequence, it is Nemotron for squared ReLU, and otherwise Starcoder2, unless the rotary positions are partial.
"""

from functools import partial

import numpy as np

from mqa_core.architectures.adapters.base import Tensors, create_config, rename_tensors, transform_tensor
from mqa_core.architectures.family import GELU_ACTIVATIONS, Config
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor
from mqa_core.errors import InputError

_FALCON = {
    "embed_in": "transformer.word_embeddings",
    "final_layer_norm": "transformer.ln_f",
    "layers.{}.input_layernorm": "transformer.h.{}.ln_attn",
    "layers.{}.post_attention_layernorm": "transformer.h.{}.ln_mlp",
    "layers.{}.attention.query_key_value": "transformer.h.{}.self_attention.query_key_value",
    "layers.{}.attention.dense": "transformer.h.{}.self_attention.dense",
    "layers.{}.mlp.dense_h_to_4h": "transformer.h.{}.mlp.dense_h_to_4h",
    "layers.{}.mlp.dense_4h_to_h": "transformer.h.{}.mlp.dense_4h_to_h",
}
_NEMOTRON = {
    "embed_in": "model.embed_tokens",
    "final_layer_norm": "model.norm",
    "layers.{}.input_layernorm": "model.layers.{}.input_layernorm",
    "layers.{}.post_attention_layernorm": "model.layers.{}.post_attention_layernorm",
    "layers.{}.attention.dense": "model.layers.{}.self_attn.o_proj",
    "layers.{}.mlp.dense_h_to_4h": "model.layers.{}.mlp.up_proj",
    "layers.{}.mlp.dense_4h_to_h": "model.layers.{}.mlp.down_proj",
}
_STARCODER2 = {old: new.replace("up_proj", "c_fc").replace("down_proj", "c_proj") for old, new in _NEMOTRON.items()}
_PHI = {
    old: new.replace("up_proj", "fc1").replace("down_proj", "fc2").replace("o_proj", "dense")
    for old, new in (_NEMOTRON | {"final_layer_norm": "model.final_layernorm"}).items()
}
_LM_HEAD = {"embed_out": "lm_head", "lm_head": "lm_head"}


def _parse_rope(old: Config) -> tuple[float, int, int]:
    """Return the RoPE base, the number of rotary channels and head_dim."""
    rope = old.get("rope_scaling") or old.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default" or not old.get("attention_bias", True):
        raise InputError("a GPT-NeoX with scaled rotary positions or without attention biases has no equivalent class")
    head_dim = old["hidden_size"] // old["num_attention_heads"]
    rotary_fraction = rope.get("partial_rotary_factor", old.get("rotary_pct", 0.25))
    theta = rope.get("rope_theta") or old.get("rotary_emb_base") or 10000
    return float(theta), int(head_dim * rotary_fraction), head_dim


def _select_model_type(old: Config) -> str:
    (_, rotary, head_dim), activation = _parse_rope(old), old.get("hidden_act", "gelu")
    if old.get("use_parallel_residual", True):
        return "falcon" if activation in GELU_ACTIVATIONS else "phi"
    return "starcoder2" if rotary == head_dim and activation != "relu2" else "nemotron"


def adapt_config(old: Config) -> Config:
    theta, rotary, head_dim = _parse_rope(old)
    heads, activation, epsilon = (
        old["num_attention_heads"],
        old.get("hidden_act", "gelu"),
        old.get("layer_norm_eps", 1e-5),
    )
    shared = {key: old[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")}
    shared["max_position_embeddings"] = old.get("max_position_embeddings", 2048)
    shared["tie_word_embeddings"] = old.get("tie_word_embeddings", False)
    rope = {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": rotary / head_dim}
    if (model_type := _select_model_type(old)) != "falcon":
        shared |= {"num_key_value_heads": heads, "intermediate_size": old["intermediate_size"]}
        shared |= {"hidden_act": activation, "rope_parameters": rope}
        if model_type == "phi":
            return create_config(
                old, "phi", "PhiForCausalLM", **shared, layer_norm_eps=epsilon, partial_rotary_factor=rotary / head_dim
            )
        if model_type == "starcoder2":
            return create_config(
                old, "starcoder2", "Starcoder2ForCausalLM", **shared, use_bias=True, norm_epsilon=epsilon
            )
        return create_config(
            old,
            "nemotron",
            "NemotronForCausalLM",
            **shared,
            head_dim=head_dim,
            attention_bias=True,
            mlp_bias=True,
            norm_eps=epsilon,
            partial_rotary_factor=rotary / head_dim,
        )
    if rotary < head_dim:  # Falcon rotates the whole head, so the other channels get frequency zero.
        rope |= {"rope_type": "proportional", "rope_theta": theta ** (head_dim / rotary)}
    return create_config(
        old,
        "falcon",
        "FalconForCausalLM",
        **shared,
        num_kv_heads=heads,
        new_decoder_architecture=True,
        parallel_attn=True,
        num_ln_in_parallel_attn=2,
        bias=True,
        ffn_hidden_size=old["intermediate_size"],
        activation=activation,
        layer_norm_epsilon=epsilon,
        rope_parameters=rope,
    )


def _reorder_rotary_channels(rows: np.ndarray, heads: int, rotary: int, head_dim: int) -> np.ndarray:
    """Move the second half of each query's and key's rotary channels to the middle of the head."""
    first, second, non_rotary = np.split(np.arange(head_dim), [rotary // 2, rotary])
    order = np.concatenate([first, non_rotary[: len(non_rotary) // 2], second, non_rotary[len(non_rotary) // 2 :]])
    rows = rows.reshape(heads, 3, head_dim, -1)
    return np.concatenate([rows[:, :2, order], rows[:, 2:]], 1)


def _extract_projection(fused: TensorReference, heads: int, part: int) -> TensorReference:
    shape = (fused.shape[0] // 3, *fused.shape[1:])
    return create_lazy_tensor(fused, shape, lambda: fused.load_array().reshape(heads, 3, -1)[:, part])


def _fold_norm(projection: str, norm: str, tensors: Tensors) -> Tensors:
    weight, bias, gain, shift = (
        tensors[f"{name}.{kind}"] for name in (projection, norm) for kind in ("weight", "bias")
    )

    def load_float32(tensor: TensorReference) -> np.ndarray:
        return tensor.load_array().astype(np.float32)

    return {
        f"{projection}.weight": transform_tensor(weight, lambda rows: rows * load_float32(gain)),
        f"{projection}.bias": transform_tensor(bias, lambda rows: rows + load_float32(weight) @ load_float32(shift)),
    }


def _fold_norms(old: Tensors, source: Config) -> Tensors:
    """Phi has one norm in each layer where GPT-NeoX has two, so their gains and biases move into the projections."""
    new = {name: tensor for name, tensor in old.items() if "post_attention_layernorm" not in name}
    for layer in (f"model.layers.{index}" for index in range(source["num_hidden_layers"])):
        norm = f"{layer}.input_layernorm"
        for letter in "qkv":
            new |= _fold_norm(f"{layer}.self_attn.{letter}_proj", norm, old)
        new |= _fold_norm(f"{layer}.mlp.fc1", f"{layer}.post_attention_layernorm", old)
        new[f"{norm}.weight"] = transform_tensor(old[f"{norm}.weight"], np.ones_like)
        new[f"{norm}.bias"] = transform_tensor(old[f"{norm}.bias"], np.zeros_like)
    embedding = old["model.embed_tokens.weight"]
    return new | {
        "lm_head.bias": create_lazy_tensor(embedding, embedding.shape[:1], partial(np.zeros, embedding.shape[0]))
    }


def adapt_tensors(old: Tensors, source: Config) -> Tensors:
    heads, (_, rotary, head_dim) = source["num_attention_heads"], _parse_rope(source)
    if (model_type := _select_model_type(source)) == "falcon":
        reorder = partial(_reorder_rotary_channels, heads=heads, rotary=rotary, head_dim=head_dim)
        new = rename_tensors(old, _FALCON | _LM_HEAD)
        return new | {
            name: transform_tensor(tensor, reorder) for name, tensor in new.items() if "query_key_value" in name
        }
    new = rename_tensors(old, {"starcoder2": _STARCODER2, "nemotron": _NEMOTRON, "phi": _PHI}[model_type] | _LM_HEAD)
    if model_type == "nemotron":  # Nemotron's norms add 1 to their gain.
        new |= {
            name: transform_tensor(tensor, lambda gain: gain - 1)
            for name, tensor in new.items()
            if "norm.weight" in name
        }
    for part, letter in enumerate("qkv"):
        fused = rename_tensors(
            old, {"layers.{}.attention.query_key_value": f"model.layers.{{}}.self_attn.{letter}_proj"}
        )
        new |= {name: _extract_projection(tensor, heads, part) for name, tensor in fused.items()}
    return _fold_norms(new, source) if model_type == "phi" else new
