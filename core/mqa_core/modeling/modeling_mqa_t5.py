"""T5 whose decoder has fewer key and value heads than query heads. It needs only torch and transformers 5.27 or later.

mqa-tools copies this file into each converted T5, under the Apache License 2.0.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, T5Config, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5Attention


class MqaT5Config(T5Config):
    model_type = "mqa_t5"
    num_key_value_heads: int = 1  # Of the decoder's self-attention and cross-attention.


class MqaT5Attention(T5Attention):
    """Query head h reads KV head h // group size.

    Stock T5 shares one position bias among its blocks. Here each has its own, since each orders its heads differently.
    """

    def __init__(self, config: Any, layer_idx: int, is_causal: bool) -> None:
        super().__init__(config, layer_idx=layer_idx, is_causal=is_causal)
        self.kv_heads = config.num_key_value_heads
        self.k = nn.Linear(config.d_model, self.kv_heads * config.d_kv, bias=False)
        self.v = nn.Linear(config.d_model, self.kv_heads * config.d_kv, bias=False)
        if is_causal:
            self.position_bias_table = nn.Parameter(
                torch.zeros(config.num_heads, config.relative_attention_num_buckets)
            )

    def _get_keys_and_values(self, states: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
        """Return [batch, KV heads, tokens, d_kv] each, with the cached tokens."""
        if isinstance(cache, EncoderDecoderCache) and self.is_causal:
            cache = cache.self_attention_cache
        elif isinstance(cache, EncoderDecoderCache):
            if cache.is_updated.get(self.layer_idx):
                layer = cache.cross_attention_cache.layers[self.layer_idx]
                return layer.keys, layer.values
            cache.is_updated[self.layer_idx], cache = True, cache.cross_attention_cache
        keys, values = (linear(states).unflatten(2, (self.kv_heads, -1)).transpose(1, 2) for linear in (self.k, self.v))
        return (keys, values) if cache is None else cache.update(keys, values, self.layer_idx)

    def _compute_buckets(self, query_positions: Tensor, key_count: int) -> Tensor:
        """Return [queries, keys]: the column of `position_bias_table`, or -1 for a later key."""
        offsets = torch.arange(key_count, device=query_positions.device) - query_positions[:, None]
        buckets = self._relative_position_bucket(
            offsets, False, self.relative_attention_num_buckets, self.relative_attention_max_distance
        )
        return buckets.masked_fill(offsets > 0, -1)

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`position_bias`, which each block passes to the next, holds the result of `_compute_buckets`."""
        batch_size, length, _ = hidden_states.shape
        buckets, minimum = position_bias, torch.finfo(hidden_states.dtype).min
        if self.is_causal and buckets is None:  # Before the cache is updated.
            start = 0 if cache is None else cache.get_seq_length(self.layer_idx)
            positions = torch.arange(length, device=hidden_states.device) + start
        keys, values = self._get_keys_and_values(hidden_states if key_value_states is None else key_value_states, cache)
        bias = hidden_states.new_zeros(1, 1, 1, 1)
        if self.is_causal:
            buckets = self._compute_buckets(positions, keys.shape[2]) if buckets is None else buckets
            bias = self.position_bias_table[None, :, buckets].masked_fill(buckets < 0, minimum)
        if mask is not None:
            bias = torch.where(mask if mask.dtype == torch.bool else mask == 0, bias, minimum)

        # The queries of a group are stacked as further rows, so that the keys and values are never copied.
        grouped_shape = (self.kv_heads, self.n_heads // self.kv_heads * length, -1)
        queries = self.q(hidden_states).unflatten(2, (self.n_heads, -1)).transpose(1, 2)
        queries = queries.reshape(batch_size, *grouped_shape)
        bias = bias.expand(-1, self.n_heads, length, keys.shape[2]).reshape(len(bias), *grouped_shape)
        dropout, weights = self.dropout if self.training else 0.0, None
        if self.config._attn_implementation == "eager":
            weights = nn.functional.dropout((queries @ keys.mT + bias).softmax(-1), dropout)
            output, weights = weights @ values, weights.view(batch_size, self.n_heads, length, -1)
        else:
            output = nn.functional.scaled_dot_product_attention(queries, keys, values, bias, dropout, scale=1.0)
        output = output.reshape(batch_size, self.n_heads, length, -1).transpose(1, 2).flatten(2)
        return self.o(output), buckets, weights


class MqaT5ForConditionalGeneration(T5ForConditionalGeneration):
    config: MqaT5Config
    _supports_flex_attn = False

    def __init__(self, config: MqaT5Config) -> None:
        super().__init__(config)
        for index, block in enumerate(self.decoder.block):
            block.layer[0].SelfAttention = MqaT5Attention(self.decoder.config, index, is_causal=True)
            block.layer[1].EncDecAttention = MqaT5Attention(self.decoder.config, index, is_causal=False)
        self.post_init()
