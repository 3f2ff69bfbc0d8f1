"""Score the student's predictions on the held-out batches against the teacher's."""

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.execution.activations import StatesByBatch
from mqa_core.scores import ValidationScores
from mqa_core.training.token_metrics import compute_token_metrics, summarize_validation


def _get_scored_mask(batch: Batch) -> Tensor:
    """Return [windows, length]: the answers' positions in a retrieval batch, and otherwise all but the last."""
    length = batch.ids.shape[1]
    return (torch.arange(length) < length - 1).expand_as(batch.ids) if batch.target_mask is None else batch.target_mask


def _get_window_mask(batch: Batch) -> Tensor:
    """As `_get_scored_mask`, after any source tokens."""
    source_length = 0 if batch.source_ids is None else batch.source_ids.shape[1]
    return torch.nn.functional.pad(_get_scored_mask(batch), (source_length, 0))


def score_outputs(
    context: FitContext, teacher_outputs: StatesByBatch, student_outputs: StatesByBatch
) -> ValidationScores:
    """The outputs are those of the last layer, [windows, length, hidden] for each of `calibration.held_out`."""
    norm, head = context.loader.final_norm_and_lm_head

    def compute_metrics(batch: Batch) -> Tensor:
        mask = _get_scored_mask(batch)
        expected, actual = (norm(outputs[batch])[mask] for outputs in (teacher_outputs, student_outputs))
        return torch.stack(compute_token_metrics(head, expected, head, actual, batch.ids.roll(-1, 1)[mask]))

    text, retrieval = context.calibration.validation, context.calibration.retrieval_validation
    target_mask = torch.cat(list(map(_get_window_mask, retrieval)))
    return summarize_validation(map(compute_metrics, text), map(compute_metrics, retrieval), target_mask)
