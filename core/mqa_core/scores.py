"""Held-out scores, as conversion and distillation report them."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class RetrievalScore:
    """An answer is correct if each of its tokens is the model's first choice. Losses and `kl` are nats per answer."""

    context: int
    answers: int
    teacher_accuracy: float
    student_accuracy: float
    teacher_loss: float
    student_loss: float
    kl: float
    kl_standard_error: float


def compute_retrieval_kl_limit(before: RetrievalScore, after: RetrievalScore) -> float:
    """Training has made retrieval worse if `after.kl` exceeds this. One answer can dominate a mean of a few dozen."""
    return before.kl + math.hypot(before.kl_standard_error, after.kl_standard_error)


class ValidationScores(NamedTuple):
    drift: float
    kl: float
    retrieval: RetrievalScore | None  # None if the model's context is too short for any fact.


def format_retrieval(score: RetrievalScore | None, before: RetrievalScore | None = None) -> str:
    if score is None:
        return "not measured"
    prefix = f"{before.student_accuracy:.0%} -> " if before else ""
    return (
        f"{prefix}{score.student_accuracy:.0%} of {score.answers} held-out facts in {score.context:,} tokens "
        f"(the original: {score.teacher_accuracy:.0%})"
    )
