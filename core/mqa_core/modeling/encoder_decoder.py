"""Run an encoder-decoder on pairs that are laid out as one sequence: the source, the decoder's start token, the target.

With that layout, the code that scores, distils and generates is the same as for a decoder.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EncoderDecoderCache

_ENCODER_CHUNK_TOKENS = 8192


class EncodedSources(NamedTuple):
    """The fields are the decoder's arguments."""

    encoder_hidden_states: Tensor  # [pairs, source tokens, hidden]
    encoder_attention_mask: Tensor  # [pairs, source tokens]


class PairCache(EncoderDecoderCache):
    """After the first forward pass it holds the sources, and later ones take only target tokens."""

    sources: EncodedSources | None = None

    def reorder_cache(self, indices: Tensor) -> None:
        super().reorder_cache(indices)
        assert self.sources
        self.sources = EncodedSources(*(tensor[indices] for tensor in self.sources))


def get_decoder_start_id(config: Any) -> int:
    return getattr(config, "decoder_start_token_id", None) or 0


def encode_sources(encoder: Any, ids: Tensor, should_chunk: bool = True) -> EncodedSources:
    """`ids` [pairs, source tokens] is padded with -1. Chunks bound the memory of the position bias."""
    chunks = ids.split(max(1, _ENCODER_CHUNK_TOKENS // ids.shape[1])) if should_chunk else [ids]
    states = [encoder(input_ids=chunk.clamp(min=0), attention_mask=chunk >= 0).last_hidden_state for chunk in chunks]
    return EncodedSources(torch.cat(states), ids >= 0)


def _locate_pairs(ids: list[int], starts: list[int], start_id: int) -> list[tuple[range, range]]:
    """Return the indices of each source and target. A pair without a start token has its last token as the target."""
    pairs = []
    for start, stop in pairwise([*starts, len(ids)]):
        separator = next((index for index in range(start, stop) if ids[index] == start_id), stop - 1)
        while stop > separator + 1 and ids[stop - 1] == 0:  # Padding.
            stop -= 1
        pairs.append((range(start, separator), range(separator, stop)))
    return pairs


def compute_pair_states(model: Any, ids: Tensor, cache: PairCache | None, is_start: Tensor) -> Tensor:
    """Return [batch, tokens, hidden], which is zero outside the targets.

    `is_start` [batch, tokens] marks the first token of each pair in `ids` [batch, tokens].
    """
    arguments = {"cache": cache, "use_cache": cache is not None}
    if cache is not None and cache.sources:
        return model.decoder(input_ids=ids, **cache.sources._asdict(), **arguments).last_hidden_state
    flat_ids, start_id = ids.flatten(), get_decoder_start_id(model.config)
    pairs = [
        [torch.arange(span.start, span.stop) + row * ids.shape[1] for span in spans]
        for row, (row_ids, flags) in enumerate(zip(ids.tolist(), is_start.cpu(), strict=True))
        for spans in _locate_pairs(row_ids, flags.nonzero()[:, 0].tolist(), start_id)
    ]
    # The extra entry gives empty sources a width of one.
    source_indices, target_indices = (
        pad_sequence([*part, torch.tensor([-1])], True, -1)[:-1].to(ids.device) for part in zip(*pairs, strict=True)
    )
    # In training, each process must run a sharded encoder equally often.
    sources = encode_sources(model.encoder, flat_ids[source_indices].where(source_indices >= 0, -1), cache is not None)
    if cache is not None:
        cache.sources = sources
    hidden = model.decoder(input_ids=flat_ids[target_indices], **sources._asdict(), **arguments).last_hidden_state
    is_target = target_indices >= 0
    states = hidden.new_zeros(ids.numel(), hidden.shape[-1])
    return states.index_copy(0, target_indices[is_target], hidden[is_target]).view(*ids.shape, -1)
