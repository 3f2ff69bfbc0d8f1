"""Measure what a conversion lost and gained."""

from mqa_eval.api import evaluate
from mqa_eval.results import Evaluation, Score

__all__ = ["Evaluation", "Score", "evaluate"]
