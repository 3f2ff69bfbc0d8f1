"""mT5, which is T5 with other defaults and no scale on the decoder's output."""

from mqa_core.architectures.adapters import t5
from mqa_core.architectures.family import Config

_DEFAULTS = {"vocab_size": 250112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}

adapt_tensors = t5.adapt_tensors


def adapt_config(old: Config) -> Config:
    return t5.adapt_config(_DEFAULTS | old | {"scale_decoder_outputs": False})
