"""Causal attention for CPUs, as batched matrix products over blocks of queries.

In bfloat16, torch's fused CPU kernel reaches a tenth of the matrix-product rate, and this is about three times as fast.
Everything except unmasked causal attention and decoding goes to the stock kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_BACKEND_NAME = "mqa_blocked"
_BLOCK_TOKENS = 128


def compute_causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """`query` is [batch, heads, tokens, d], `key` and `value` [batch, KV heads, tokens, d].

    Returns [batch, tokens, heads, d].
    """
    batch_size, head_count, token_count, _ = query.shape
    kv_heads = key.shape[1]
    group_size = head_count // kv_heads
    # [batch * KV heads, tokens * group_size, d], so that the heads of a group share one product.
    query = (query * scale).unflatten(1, (kv_heads, group_size)).transpose(2, 3)
    query = query.reshape(batch_size * kv_heads, token_count * group_size, -1)
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    block_tokens = min(_BLOCK_TOKENS, token_count)
    causal_mask = query.new_full((block_tokens, token_count + block_tokens), -torch.inf).triu(token_count + 1)
    causal_mask = causal_mask.repeat_interleave(group_size, 0)
    outputs = []
    for start, block in zip(
        range(0, token_count, block_tokens), query.split(block_tokens * group_size, 1), strict=True
    ):
        stop = min(start + block_tokens, token_count)
        mask = causal_mask[: block.shape[1], token_count - start :][:, :stop]
        scores = torch.baddbmm(mask, block.contiguous(), key[:, :stop].contiguous().mT)
        outputs.append(scores.softmax(-1) @ value[:, :stop].contiguous())
    output = torch.cat(outputs, 1).view(batch_size, kv_heads, token_count, group_size, -1)
    return output.transpose(1, 2).reshape(batch_size, token_count, head_count, -1)


def _compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    modifiers = map(kwargs.get, ("softcap", "s_aux", "position_bias"))
    if all(modifier is None for modifier in modifiers) and not kwargs.get("dropout"):
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        if query.shape[2] == key.shape[2] and attention_mask is None:
            return compute_causal_attention(query, key, value, scale), None
        if query.shape[2] == 1 and (attention_mask is None or attention_mask.shape[1] == 1):
            # [batch, KV heads, group_size, d], so that the heads of a group read their cache once.
            grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
            output = nn.functional.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=scale)
            return output.reshape(query.shape[0], 1, query.shape[1], -1), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(_BACKEND_NAME, _compute_attention)
AttentionMaskInterface.register(_BACKEND_NAME, sdpa_mask)


def get_attention_backend(model: Any) -> str:
    return model.config._attn_implementation


def select_attention_backend(model: Any, device: torch.device) -> None:
    if device.type == "cpu" and get_attention_backend(model) == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_BACKEND_NAME)
