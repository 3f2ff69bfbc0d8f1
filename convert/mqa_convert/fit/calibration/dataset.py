"""Calibration batches and their splits."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

Rows = Tensor | slice  # Indices of windows in a batch.
ALL_ROWS = slice(None)


@dataclass(frozen=True, eq=False)
class Batch:
    """Hashed by identity, as a cache key. Positions from `offset_start_index` on are raised by `position_offset`."""

    ids: Tensor  # [windows, length]
    offset_start_index: int = 0
    position_offset: int = 0
    target_mask: Tensor | None = None  # [windows, length]: true where the next token must be retrieved.
    # For an encoder-decoder, whose `ids` are then the decoder's: [windows, source length], padded with -1.
    source_ids: Tensor | None = None
    first_position: int = 0

    def __getitem__(self, rows: Rows) -> "Batch":
        target_mask, source_ids = (None if part is None else part[rows] for part in (self.target_mask, self.source_ids))
        return replace(self, ids=self.ids[rows], target_mask=target_mask, source_ids=source_ids)

    @property
    def token_count(self) -> int:
        return self.ids.numel()

    @property
    def source_mask(self) -> Tensor:
        assert self.source_ids is not None
        return self.source_ids >= 0

    @property
    def position_ids(self) -> Tensor:
        indices = torch.arange(self.ids.shape[1])
        return self.first_position + indices + (indices >= self.offset_start_index) * self.position_offset

    @property
    def signature(self) -> Hashable:
        """Batches with one signature have the same masks, RoPE tables and encoder states."""
        sources = None if self.source_ids is None else self.source_ids.numpy().tobytes()
        return (*self.ids.shape, self.offset_start_index, self.position_offset, self.first_position, sources)


@dataclass(frozen=True)
class CalibrationSet:
    text: list[Batch]  # Ordinary windows, then retrieval windows.
    validation: list[Batch]
    # Windows of a few tokens, from sinks/probes.py.
    short: list[Batch]
    short_validation: list[Batch]  # The first batch has windows of one token.
    sink_monitors: list[Batch]  # A subset that is small enough to run repeatedly, with the same first batch.
    retrieval_validation: list[Batch] = field(default_factory=list)
    extra_text: list[Batch] = field(default_factory=list)  # For end-to-end tuning only.
    batch_multiplier: int = 1  # The size of a batch of `text`, in units of `batch_tokens`.

    def alternate_first_positions(self, first_positions: list[int]) -> "CalibrationSet":
        """In each list, the batches take the `first_positions` in turn, from the last."""
        lists: dict[str, Any] = {
            name: [replace(batch, first_position=start) for batch, start in zip(batches, cycle(first_positions[::-1]))]
            for name, batches in vars(self).items()
            if isinstance(batches, list)
        }
        return replace(self, **lists)

    def get_batch_weight(self, batch: Batch) -> float:
        """Larger batches of text must not outweigh the short windows, whose batches do not grow."""
        return 1.0 if batch in self.short else 1 / self.batch_multiplier

    @property
    def ordinary_text(self) -> list[Batch]:
        return [batch for batch in self.text if batch.target_mask is None]

    @property
    def training(self) -> list[Batch]:
        return self.text + self.short

    @property
    def held_out(self) -> list[Batch]:
        return self.validation + self.retrieval_validation

    @property
    def layerwise_batches(self) -> list[Batch]:
        return self.training + self.validation + self.short_validation
