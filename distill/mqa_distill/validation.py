"""Held-out drift, KL and retrieval during training."""

from functools import partial

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from mqa_core.data.retrieval import build_validation_windows
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.scores import ValidationScores
from mqa_core.training.token_metrics import compute_token_metrics, summarize_validation
from mqa_distill.loaders.base import TrainingBatch
from mqa_distill.train_step import MicroBatch, TrainStep

_MIN_RETRIEVAL_TOKENS, _MAX_RETRIEVAL_TOKENS = 1024, 3072


class Validator:
    """The teacher runs once, since its hidden states on the held-out windows never change."""

    def __init__(
        self, train_step: TrainStep, text: TrainingBatch, tokenizer: Tokenizer, context_length: int, seed: int
    ) -> None:
        self._train_step = train_step
        starts, windows = train_step.first_positions, text.windows[text.windows >= 0]
        self._text = [batch for start in starts for batch in train_step.iterate_micro_batches(text, start)]
        token_count = min(_MAX_RETRIEVAL_TOKENS, max(_MIN_RETRIEVAL_TOKENS, windows.numel()))
        retrieval = build_validation_windows(tokenizer, windows.tolist(), token_count, context_length, seed)
        self._target_mask = torch.tensor([window.target_mask for window in retrieval])
        # The last token has no target, so it is never an answer's predecessor.
        batch = TrainingBatch.from_windows(torch.tensor([[*window.ids, 0] for window in retrieval]))
        self._retrieval = list(
            train_step.iterate_micro_batches(batch._replace(token_weights=self._target_mask.float()), starts[-1])
        )

    def _compare(self, batch: MicroBatch, hidden: Tensor, head: LMHead) -> Tensor:
        mask, teacher_head = batch.token_weights > 0, self._train_step.teacher_head
        return torch.stack(
            compute_token_metrics(teacher_head, batch.teacher_hidden[mask], head, hidden[mask], batch.targets[mask])
        )

    def _compute_metrics(self, batch: MicroBatch) -> Tensor:
        return self._train_step.run_student(batch, partial(self._compare, batch))

    @torch.no_grad()
    def compute_scores(self) -> ValidationScores:
        text, retrieval = (map(self._compute_metrics, batches) for batches in (self._text, self._retrieval))
        scores = summarize_validation(text, retrieval, self._target_mask)
        return broadcast_object_list([scores])[0]  # Every process must make the same decisions from them.
