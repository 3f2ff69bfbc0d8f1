"""T5 and Flan-T5 as this project's subclass, in which each decoder block has its own position bias."""

import re
from itertools import count, takewhile

import numpy as np

from mqa_core.architectures.adapters.base import Tensors
from mqa_core.architectures.family import Config
from mqa_core.architectures.t5 import T5_CLASS, T5_MODEL_TYPE, T5_POSITION_BIAS
from mqa_core.checkpoint.safetensors_io import create_lazy_tensor

_DEFAULTS = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8}
_SELF_ATTENTION = "decoder.block.{}.layer.0.SelfAttention"
_DECODER_BIAS = re.compile(r"decoder\..*\.relative_attention_bias\.weight")


def adapt_config(old: Config) -> Config:
    config = _DEFAULTS | old
    return config | {
        "architectures": [T5_CLASS],
        "model_type": T5_MODEL_TYPE,
        "is_encoder_decoder": True,
        "num_key_value_heads": config["num_heads"],
        "num_decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "decoder_start_token_id": config.get("decoder_start_token_id") or 0,
        "tie_word_embeddings": True,  # As in transformers, where a stored LM head still wins.
        "scale_decoder_outputs": config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False),
    }


def adapt_tensors(old: Tensors, source: Config) -> Tensors:
    table = old[f"{_SELF_ATTENTION.format(0)}.relative_attention_bias.weight"]
    transposed = create_lazy_tensor(table, table.shape[::-1], lambda: np.ascontiguousarray(table.load_array().T))
    modules = takewhile(lambda module: f"{module}.q.weight" in old, map(_SELF_ATTENTION.format, count()))
    kept = {name: tensor for name, tensor in old.items() if not _DECODER_BIAS.fullmatch(name)}
    return kept | {f"{module}.{T5_POSITION_BIAS}": transposed for module in modules}
