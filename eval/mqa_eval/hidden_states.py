"""A model's final hidden states, through a plain or a quantized cache."""

from functools import partial

import torch
from torch import Tensor

from mqa_core.modeling.cache_quantization import CacheFormat, QuantizingCache
from mqa_core.modeling.cpu_attention import get_attention_backend
from mqa_core.modeling.forward import compute_hidden_states, create_cache
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_eval.evaluators.base import LoadedModel

_MASKED_CHUNK_TOKENS = 2048


@torch.no_grad()
def run_model(
    loaded: LoadedModel, ids: Tensor, cache_format: CacheFormat | None = None, first_position: int = 0
) -> Tensor:
    """Return [batch, tokens, hidden]. No [tokens, tokens] matrix exists for a long context."""
    model = loaded.model
    # A sliding window needs an explicit mask, and eager attention holds all its scores.
    is_quadratic = any(loaded.cache_layout.windows) or get_attention_backend(model) == "eager"
    should_chunk = is_quadratic and not model.config.is_encoder_decoder
    chunks = ids.to(model.device).split(_MASKED_CHUNK_TOKENS if should_chunk else ids.shape[1], 1)
    create_part = partial(QuantizingCache, cache_format=cache_format, should_store=len(chunks) > 1)
    cache = create_cache(model, create_part, create_part) if cache_format or len(chunks) > 1 else None
    positions = (torch.arange(ids.shape[1], device=model.device)[None] + first_position).split(chunks[0].shape[1], 1)
    with use_onednn_matmul(model.device, model.dtype):
        # As packed sequences, which consecutive positions never split, the chunks need no mask.
        parts = [
            compute_hidden_states(model, chunk, cache, position_ids if first_position else None, is_packed=True)
            for chunk, position_ids in zip(chunks, positions, strict=True)
        ]
    return torch.cat(parts, 1)
