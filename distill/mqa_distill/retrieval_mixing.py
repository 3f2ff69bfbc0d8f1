"""Replace some training windows by retrieval windows."""

import random
from dataclasses import dataclass

import torch

from mqa_core.data.retrieval import RetrievalWindowBuilder, draw_position_offset
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_distill.loaders.base import TrainingBatch

_ANSWER_WEIGHT = 3.0  # Of an answer token in the loss.


@dataclass(frozen=True)
class RetrievalMixer:
    """It has no state: a window's index decides its content, whatever the batch size and number of processes."""

    tokenizer: Tokenizer
    fraction: float
    context_length: int
    seed: int

    def mix_windows(self, source: TrainingBatch, first_window_index: int) -> TrainingBatch:
        """Each replaced window is the filler of its replacement."""
        batch, windows, length = TrainingBatch(*map(torch.clone, source)), source.windows, source.position_ids.shape[1]
        for row, index in enumerate(range(first_window_index, first_window_index + len(windows))):
            if int((index + 1) * self.fraction) > int(index * self.fraction):
                rng = random.Random(f"distil retrieval {index}:{self.seed}")
                filler = windows[row][windows[row] >= 0].tolist()
                is_chat = not source.token_weights[row].all()  # It has a separator every few dozen tokens.
                builder = RetrievalWindowBuilder(
                    self.tokenizer, self.tokenizer.remove_special_tokens(filler) if is_chat else filler, rng
                )
                window = builder.build_window(length + 1)
                batch.windows[row] = torch.tensor(window.ids)
                batch.position_ids[row], batch.target_penalties[row] = torch.arange(length), 0
                batch.token_weights[row] = torch.where(torch.tensor(window.answer_mask[1:]), _ANSWER_WEIGHT, 1.0)
                if separator := self.tokenizer.separator:
                    batch.token_weights[row, : window.ids.index(separator[-1])] = 0
                if rng.random() < 0.5:
                    batch.position_ids[row, length // 2 :] += draw_position_offset(length, self.context_length, rng)
        if (batch.position_ids[:, 1:] == 0).any():  # Beside packed sequences, a gap would start another one.
            batch.position_ids[(batch.position_ids.diff() > 1).any(1)] = torch.arange(length)
        return batch
