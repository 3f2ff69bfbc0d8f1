"""The interface of a loader, its batches and its saved state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mqa_core.errors import InputError


class TrainingBatch(NamedTuple):
    windows: Tensor  # [count, length + 1]. A shorter window is padded at its end with IGNORE_INDEX.
    position_ids: Tensor  # [count, length]. A later 0 starts a sequence that does not attend to those before it.
    token_weights: Tensor  # [count, length]
    target_penalties: Tensor  # [count, length], subtracted from the teacher's logit of the next token.

    @classmethod
    def from_windows(cls, windows: Tensor) -> "TrainingBatch":
        count, length = windows[:, 1:].shape
        return cls(
            windows.clone(),
            torch.arange(length).repeat(count, 1),
            torch.ones(count, length),
            torch.zeros(count, length),
        )

    @classmethod
    def concatenate(cls, batches: Iterable["TrainingBatch"]) -> "TrainingBatch":
        return cls(*map(torch.cat, zip(*batches, strict=True)))


@dataclass
class DataLoaderState:
    consumed_window_count: int = 0
    unique_window_count: int = 0
    epoch: int = 0
    epoch_window_count: int = 0
    # For sampled text. The KLs are from before the pool, and after each of its epochs.
    pool_index: int = 0
    pool_validation_kls: list[float] = field(default_factory=list)
    shard_tokens: int = 2**16
    # For a corpus. `text_hash` covers the first `read_token_count` tokens.
    held_out_token_count: int = 0
    read_token_count: int = 0
    text_hash: str | None = None
    # Offsets at which the text has ended. Shuffle blocks keep ending there if text is appended.
    text_end_offsets: list[int] = field(default_factory=list)
    # For conversations. `text_hash` then covers the first `read_document_count` documents.
    held_out_document_count: int = 0
    read_document_count: int = 0
    epoch_document_count: int = 0
    # Windows with generated responses cannot be rebuilt. They are JSON, which is free to copy at each step.
    pending_windows: str = "[]"
    pending_index: int = 0
    # For several --data.
    sources: list["DataLoaderState"] = field(default_factory=list)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "DataLoaderState":
        return replace(cls(**content), sources=list(map(cls.from_dict, content.get("sources", ()))))

    def check_text_hash(self, text_hash: str, description: str) -> None:
        if self.text_hash not in (None, text_hash):
            raise InputError(f"Cannot resume: the first {description}, which the saved run has read, have changed.")
        self.text_hash = text_hash

    def advance(self, window_count: int) -> None:
        self.consumed_window_count += window_count
        self.epoch_window_count += window_count
        self.unique_window_count += 0 if self.epoch else window_count


class DataLoader(ABC):
    name: str
    state: DataLoaderState
    validation_batch: TrainingBatch  # The tokens with a nonzero weight are scored.

    @abstractmethod
    def load_state(self, state: DataLoaderState) -> None:
        """Continue from `state`, which is then updated in place. The text that it has read must be unchanged."""

    @abstractmethod
    def get_next_batch(self, window_count: int) -> TrainingBatch: ...

    def is_ready(self, window_count: int) -> bool:
        """Whether `get_next_batch` can be called without `prepare_batch`."""
        return True

    def prepare_batch(self, window_count: int) -> None:  # noqa: B027
        """Run the models, if they write the next windows."""

    @property
    def needs_validation(self) -> bool:
        return False

    def record_validation(self, kl: float) -> None:  # noqa: B027
        """Only the order of sampled text depends on validation."""
