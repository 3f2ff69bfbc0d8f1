"""Augmentations that activate what short windows of ordinary text do not."""

from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.config import CalibrationConfig


def add_position_offsets(
    batches: list[Batch], context_length: int, config: CalibrationConfig, generator: torch.Generator
) -> list[Batch]:
    """Give the last `offset_fraction` of the batches a gap in their positions."""
    length, size = batches[0].ids.shape[1], (config.offset_count,)
    start_indices = torch.randint(1, length, size, generator=generator).tolist()
    offsets = torch.randint(min(context_length, config.max_position) - length + 1, size, generator=generator).tolist()
    unchanged_count = len(batches) - int(len(batches) * config.offset_fraction)
    return batches[:unchanged_count] + [
        replace(batch, offset_start_index=start_index, position_offset=offset)
        for batch, start_index, offset in zip(batches[unchanged_count:], cycle(start_indices), cycle(offsets))
    ]


def substitute_tokens(window: Tensor, vocab_size: int, config: CalibrationConfig, generator: torch.Generator) -> None:
    """Replace every occurrence of a few ids in `window` [length], in place, so that only context predicts them."""
    if torch.rand((), generator=generator) < config.substitution_probability:
        for index in torch.randint(1, len(window), (config.substituted_token_count,), generator=generator):
            window[window == window[index]] = torch.randint(vocab_size, (), generator=generator)
