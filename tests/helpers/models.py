"""Tiny random models, and comparisons of their weights and logits."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from helpers.text import VOCAB_SIZE, build_hf_tokenizer

HEADS, HEAD_DIM = 6, 8
INPUT_IDS = torch.randint(2, VOCAB_SIZE, (2, 24), generator=torch.Generator().manual_seed(0))
LLAMA_SIZES = {
    "hidden_size": HEADS * HEAD_DIM,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 128,
}


def build_random_model(config, seed=0):
    """Norms and biases are random too, and attention is far from uniform."""
    torch.manual_seed(seed)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = auto_class.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "norm" in name:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.15)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    return model


def build_config(model_type, **settings):
    defaults = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return AutoConfig.for_model(model_type, **defaults | settings)


def build_llama(seed=0, **settings):
    return build_random_model(build_config("llama", **LLAMA_SIZES | settings), seed)


def save_model(model, directory, bos=False, **kwargs):
    model.save_pretrained(directory, **kwargs)
    build_hf_tokenizer(bos).save_pretrained(directory)
    return directory


def load_model(directory, **kwargs):
    model, report = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True, **kwargs)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)


def compute_logits(model):
    return model(INPUT_IDS).logits


def compute_distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def load_tensors(directory):
    return {name: tensor for path in Path(directory).glob("*.safetensors") for name, tensor in load_file(path).items()}


def have_same_weights(first_directory, second_directory):
    first, second = load_tensors(first_directory), load_tensors(second_directory)
    return bool(first) and first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_config(directory, drop=(), **changes):
    edit_json(directory / "config.json", drop, **changes)
