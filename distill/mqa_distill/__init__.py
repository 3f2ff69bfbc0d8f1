"""Recover a converted model's quality by distilling from the original."""

from mqa_distill.api import distill
from mqa_distill.results import Distillation

__all__ = ["Distillation", "distill"]
