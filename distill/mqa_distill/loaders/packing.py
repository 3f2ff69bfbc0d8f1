"""Pack whole sequences into windows."""

from typing import NamedTuple

import torch

from mqa_core.training.distillation_loss import IGNORE_INDEX
from mqa_distill.loaders.base import TrainingBatch

# The teacher continues a loop that it is shown, so by itself it would never teach the student to leave one. At this
# size, the penalty changes the likeliest token where a phrase starts, but not inside a word.
_LOOP_PENALTY = 4.0


class TrainingSequence(NamedTuple):
    ids: list[int]
    assistant_mask: list[bool]
    loop_indices: list[int]  # The repeated tokens, if the student wrote a loop or did not stop.

    def truncate(self, length: int) -> "TrainingSequence":
        return self._replace(ids=self.ids[:length], assistant_mask=self.assistant_mask[:length])


PackedWindow = list[TrainingSequence]


def pack_sequences(sequences: list[TrainingSequence], length: int) -> list[PackedWindow]:
    """First fit in decreasing order. No sequence is longer than `length`."""
    windows: list[PackedWindow] = []
    free_counts: list[int] = []
    for sequence in sorted(sequences, key=lambda item: -len(item.ids)):
        index = next((index for index, free in enumerate(free_counts) if free >= len(sequence.ids)), len(windows))
        if index == len(windows):
            windows.append([])
            free_counts.append(length)
        windows[index].append(sequence)
        free_counts[index] -= len(sequence.ids)
    return windows


def build_packed_batch(windows: list[PackedWindow], length: int, prompt_weight: float) -> TrainingBatch:
    """Windows have `length` tokens. A position that predicts the next sequence or padding has no weight."""
    ids, position_ids = torch.full((len(windows), length), IGNORE_INDEX), torch.arange(length).repeat(len(windows), 1)
    weights, penalties = torch.zeros(2, len(windows), length)
    for row, window in enumerate(windows):
        start = 0
        for sequence_ids, assistant_mask, loop_indices in window:
            stop = start + len(sequence_ids)
            ids[row, start:stop], position_ids[row, start:] = torch.tensor(sequence_ids), torch.arange(length - start)
            weights[row, start + 1 : stop] = torch.where(torch.tensor(assistant_mask)[1:], 1.0, prompt_weight)
            penalties[row, start:][loop_indices] = _LOOP_PENALTY
            start = stop
    return TrainingBatch(ids, position_ids[:, :-1], weights[:, 1:], penalties[:, 1:])
