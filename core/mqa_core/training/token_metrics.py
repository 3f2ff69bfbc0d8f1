"""Compare two models' predictions token by token, from their final hidden states."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from mqa_core.modeling.lm_head import LMHead
from mqa_core.scores import RetrievalScore, ValidationScores


class TokenMetrics(NamedTuple):
    """Each field is [tokens], in nats or as 0 and 1."""

    teacher_loss: Tensor
    student_loss: Tensor
    kl: Tensor
    agreement: Tensor
    teacher_correct: Tensor
    student_correct: Tensor

    @property
    def drift(self) -> Tensor:
        return self.student_loss - self.teacher_loss


def _find_argmax(rows: Tensor) -> Tensor:
    # numpy's is vectorized, and several times as fast as torch's on a CPU.
    return torch.from_numpy(rows.numpy().argmax(-1)) if rows.is_cpu else rows.argmax(-1)


@torch.no_grad()
def compute_token_metrics(
    teacher_head: LMHead, teacher_hidden: Tensor, student_head: LMHead, student_hidden: Tensor, targets: Tensor
) -> TokenMetrics:
    """Hidden states are [tokens, hidden], and each row predicts its entry of `targets` [tokens]."""
    metrics = torch.empty(len(TokenMetrics._fields), len(targets), device=student_hidden.device)
    vocab_size = min(len(teacher_head.weight), len(student_head.weight))  # Further rows only pad the larger matrix.
    for chunk in teacher_head.iterate_chunks(len(targets)):
        expected = teacher_head.compute_log_probabilities(teacher_hidden[chunk])
        is_same = student_hidden is teacher_hidden
        actual = expected.clone() if is_same else student_head.compute_log_probabilities(student_hidden[chunk])
        indices = targets[chunk, None].to(student_hidden.device)
        metrics[0, chunk], metrics[1, chunk] = -expected.gather(1, indices)[:, 0], -actual.gather(1, indices)[:, 0]
        teacher_choice, student_choice = _find_argmax(expected), _find_argmax(actual)
        metrics[3, chunk] = teacher_choice == student_choice
        metrics[4, chunk], metrics[5, chunk] = teacher_choice == indices[:, 0], student_choice == indices[:, 0]
        expected, actual = expected[:, :vocab_size], actual[:, :vocab_size]
        metrics[2, chunk] = actual.sub_(expected).mul_(expected.exp_()).sum(-1).neg_().clamp_(min=0)
    return TokenMetrics(*metrics.cpu().double())


def score_retrieval(metrics: TokenMetrics, target_mask: Tensor) -> RetrievalScore | None:
    """`metrics` are those of the true entries of `target_mask` [windows, length]. Each run of them is one answer."""
    is_first = (target_mask & ~torch.nn.functional.pad(target_mask, (1, -1)))[target_mask].cpu()
    if not (answer_count := int(is_first.sum())):
        return None

    def sum_by_answer(values: Tensor) -> Tensor:
        return values.new_zeros(answer_count).index_add(0, is_first.cumsum(0) - 1, values)

    def compute_accuracy(is_correct: Tensor) -> float:
        return int((sum_by_answer(1 - is_correct) == 0).sum()) / answer_count

    return RetrievalScore(
        context=target_mask.shape[1],
        answers=answer_count,
        teacher_accuracy=compute_accuracy(metrics.teacher_correct),
        student_accuracy=compute_accuracy(metrics.student_correct),
        teacher_loss=float(metrics.teacher_loss.sum()) / answer_count,
        student_loss=float(metrics.student_loss.sum()) / answer_count,
        kl=float(metrics.kl.sum()) / answer_count,
        kl_standard_error=float(sum_by_answer(metrics.kl).std(correction=0)) / answer_count**0.5,
    )


def summarize_validation(text: Iterable[Tensor], retrieval: Iterable[Tensor], target_mask: Tensor) -> ValidationScores:
    """Each tensor is one batch's stacked TokenMetrics. `target_mask` is as in `score_retrieval`."""
    on_text, on_answers = (TokenMetrics(*torch.cat(list(batches), 1)) for batches in (text, retrieval))
    return ValidationScores(
        float(on_text.drift.mean()), float(on_text.kl.mean()), score_retrieval(on_answers, target_mask)
    )
