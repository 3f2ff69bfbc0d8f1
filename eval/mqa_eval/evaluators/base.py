"""The interface of an evaluator."""

from dataclasses import dataclass
from typing import Protocol

from mqa_core.architectures.kv_cache import CacheLayout
from mqa_core.checkpoint.source import Source
from mqa_core.modeling.cache_quantization import CacheFormat
from mqa_core.modeling.loading import Model
from mqa_eval.options import EvalOptions
from mqa_eval.results import ModelInfo


@dataclass(frozen=True)
class LoadedModel:
    source: Source
    model: Model
    info: ModelInfo
    cache_layout: CacheLayout


def list_cache_formats(options: EvalOptions, is_teacher: bool) -> list[CacheFormat | None]:
    """None is the plain cache. With it, the teacher is the reference, and is a result only if there is no student."""
    formats = [CacheFormat(bits, options.kv_format) for bits in dict.fromkeys(options.kv_bits)]
    return [*formats] if is_teacher and options.student else [None, *formats]


class Evaluator(Protocol):
    """Its constructor checks its options, before any weights are loaded."""

    def prepare(self, teacher: LoadedModel) -> None:
        """The teacher is freed afterwards, unless the evaluator keeps it."""

    def evaluate(self, student: LoadedModel) -> None: ...
