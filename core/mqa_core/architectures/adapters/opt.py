"""Pre-norm OPT as gpt_bigcode."""

from mqa_core.architectures.adapters.base import Tensors, create_config, fuse_qkv_by_head, rename_tensors
from mqa_core.architectures.family import Config
from mqa_core.checkpoint.safetensors_io import create_lazy_tensor
from mqa_core.errors import InputError

_POSITION_OFFSET = 2
_MODULES = {
    "decoder.embed_tokens": "transformer.wte",
    "decoder.embed_positions": "transformer.wpe",
    "decoder.final_layer_norm": "transformer.ln_f",
    "layers.{}.self_attn_layer_norm": "transformer.h.{}.ln_1",
    "layers.{}.final_layer_norm": "transformer.h.{}.ln_2",
    "layers.{}.self_attn.out_proj": "transformer.h.{}.attn.c_proj",
    "layers.{}.fc1": "transformer.h.{}.mlp.c_fc",
    "layers.{}.fc2": "transformer.h.{}.mlp.c_proj",
    "lm_head": "lm_head",
}


def adapt_config(old: Config) -> Config:
    if not old.get("do_layer_norm_before", True) or old.get("_remove_final_layer_norm"):
        raise InputError("it is a post-norm OPT, and the only class with learned positions and one KV head is pre-norm")
    has_biases_and_gains = old.get("enable_bias", True) and old.get("layer_norm_elementwise_affine", True)
    if not has_biases_and_gains or (old.get("word_embed_proj_dim") or old["hidden_size"]) != old["hidden_size"]:
        raise InputError("gpt_bigcode has no form of an OPT with projected embeddings, or without biases or norm gains")
    return create_config(
        old,
        "gpt_bigcode",
        "GPTBigCodeForCausalLM",
        multi_query=False,
        n_embd=old["hidden_size"],
        n_head=old["num_attention_heads"],
        n_layer=old["num_hidden_layers"],
        n_inner=old["ffn_dim"],
        n_positions=old["max_position_embeddings"],
        activation_function=old.get("activation_function", "relu"),
        tie_word_embeddings=old.get("tie_word_embeddings", True),
        resid_pdrop=old.get("dropout", 0.1),
        attn_pdrop=old.get("attention_dropout", 0.0),
        embd_pdrop=0.0,
    )


def adapt_tensors(old: Tensors, source: Config) -> Tensors:
    new = rename_tensors(old, _MODULES)
    positions = new["transformer.wpe.weight"]
    shape = (positions.shape[0] - _POSITION_OFFSET, positions.shape[1])
    new["transformer.wpe.weight"] = create_lazy_tensor(
        positions, shape, lambda: positions.load_array()[_POSITION_OFFSET:]
    )
    projections = [
        rename_tensors(old, {f"layers.{{}}.self_attn.{letter}_proj": "transformer.h.{}.attn.c_attn"})
        for letter in "qkv"
    ]
    return new | {
        name: fuse_qkv_by_head([part[name] for part in projections], source["num_attention_heads"])
        for name in projections[0]
    }
