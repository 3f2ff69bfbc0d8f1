"""Calibration batches of ordinary text."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from mqa_convert.fit.calibration.augmentation import add_position_offsets, substitute_tokens
from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.config import CalibrationConfig
from mqa_core.data.windows import prepend_bos, split_windows
from mqa_core.modeling.tokenizer import Tokenizer

Windows = list[list[int]]


@dataclass(frozen=True)
class TextBatchBuilder:
    tokenizer: Tokenizer
    context_length: int
    config: CalibrationConfig
    generator: torch.Generator

    def draw_windows(self, tokens: Tensor, length: int, *token_counts: int) -> list[Windows]:
        """Return disjoint random windows of `tokens` [tokens], up to each of `token_counts` in turn."""
        length, tokenizer = min(length, self.context_length), self.tokenizer
        windows = split_windows(tokens.tolist(), length)
        order = torch.randperm(len(windows), generator=self.generator).tolist()
        has_bos = (torch.rand(len(windows), generator=self.generator) < tokenizer.bos_probability).tolist()
        shuffled = (
            prepend_bos(tokenizer.document_start if bos else [], windows[index])
            for index, bos in zip(order, has_bos, strict=True)
        )
        return [list(islice(shuffled, token_count // length)) for token_count in token_counts]

    def split_batches(self, windows: Tensor, multiplier: int = 1) -> list[Batch]:
        """The batches are views of `windows` [windows, length]."""
        return [Batch(ids) for ids in windows.split(max(1, multiplier * self.config.batch_tokens // windows.shape[1]))]

    def build_augmented_batches(self, windows: Windows, multiplier: int) -> list[Batch]:
        if not windows:
            return []
        shuffled = torch.tensor(windows)[torch.randperm(len(windows), generator=self.generator)]
        batches = add_position_offsets(
            self.split_batches(shuffled, multiplier), self.context_length, self.config, self.generator
        )
        for window in shuffled:
            substitute_tokens(window, self.tokenizer.vocab_size, self.config, self.generator)
        return batches
