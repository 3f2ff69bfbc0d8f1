"""Convert a checkpoint to fewer KV heads."""

from mqa_convert.api import convert
from mqa_convert.plan import Plan
from mqa_convert.results import Conversion

__all__ = ["Conversion", "Plan", "convert"]
