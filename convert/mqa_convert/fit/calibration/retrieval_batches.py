"""Calibration batches of retrieval windows."""

from itertools import cycle

import torch

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.config import FitConfig
from mqa_core.data.retrieval import RetrievalWindow, RetrievalWindowBuilder, draw_position_offset


def create_retrieval_batch(windows: list[RetrievalWindow], position_offset: int = 0) -> Batch:
    ids, target_mask = (
        torch.tensor([window.ids for window in windows]),
        torch.tensor([window.target_mask for window in windows]),
    )
    return Batch(ids, ids.shape[1] // 2, position_offset, target_mask)


def build_retrieval_batches(
    builder: RetrievalWindowBuilder, token_count: int, context_length: int, config: FitConfig, multiplier: int
) -> list[Batch]:
    """Every second batch has a gap in its positions, between most statements and their repetitions."""
    batches: list[Batch] = []
    for window_tokens in cycle(config.retrieval.window_lengths):
        if not (batch_tokens := min(multiplier * window_tokens, token_count)):
            break
        length = min(window_tokens, batch_tokens, context_length)
        offset = draw_position_offset(length, context_length, builder.rng) if len(batches) % 2 else 0
        batches.append(
            create_retrieval_batch([builder.build_window(length) for _ in range(batch_tokens // length)], offset)
        )
        token_count -= batch_tokens
    return batches
