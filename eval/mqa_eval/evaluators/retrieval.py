"""Score planted facts teacher-forced, in one forward pass for each context."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mqa_core.errors import InputError
from mqa_core.modeling.cache_quantization import CacheFormat
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import list_first_positions
from mqa_core.modeling.tokenizer import PAIR_TOKENS, Tokenizer
from mqa_core.reporting import create_progress_bar
from mqa_eval.evaluators.base import LoadedModel, list_cache_formats
from mqa_eval.hidden_states import run_model
from mqa_eval.options import DEFAULT_RETRIEVAL_CONTEXTS, EvalOptions
from mqa_eval.results import DepthAccuracy, Retrieval
from mqa_eval.retrieval_contexts import DEPTH_RANGE_COUNT, RetrievalContext, build_contexts

_MIN_TEACHER_ACCURACY = 0.25  # Below it, the ratio of two accuracies is mostly noise.


class _Answers(NamedTuple):
    is_correct: Tensor  # [answers], as 0 and 1
    loss: Tensor  # [answers], in nats


def _score_answers(loaded: LoadedModel, contexts: list[RetrievalContext], cache_format: CacheFormat | None) -> _Answers:
    head, rows = LMHead.from_model(loaded.model), []
    first_position = list_first_positions(loaded.model.config)[-1]  # As an engine serves it.
    for context in create_progress_bar(f"{loaded.info.name}, retrieval", contexts, unit="context"):
        ids = torch.tensor(context.ids, device=loaded.model.device)
        indices = torch.tensor([index for span in context.answer_spans for index in span], device=ids.device)
        log_probabilities = head.compute_log_probabilities(
            run_model(loaded, ids[None], cache_format, first_position)[0, indices - 1]
        )
        errors, losses = (
            log_probabilities.argmax(-1) != ids[indices],
            -log_probabilities.gather(1, ids[indices, None])[:, 0],
        )
        rows += [
            part.sum(1) for part in torch.stack([errors, losses]).cpu().split(list(map(len, context.answer_spans)), 1)
        ]
    error_counts, answer_losses = torch.stack(rows, 1).double()
    return _Answers((error_counts == 0).double(), answer_losses)


def resolve_context_lengths(options: EvalOptions, max_length: int, is_encoder_decoder: bool) -> list[int]:
    if too_long := [length for length in options.retrieval_context if length > max_length]:
        raise InputError(f"--retrieval-context {too_long[0]} is beyond the models' {max_length}-token context.")
    has_student = options.student or options.kv_bits
    lengths = [PAIR_TOKENS] if is_encoder_decoder else DEFAULT_RETRIEVAL_CONTEXTS
    defaults = [min(length, max_length) for length in lengths] if has_student else []
    return sorted({*(options.retrieval_context or defaults)} - {0})


class RetrievalEvaluator:
    def __init__(
        self, tokenizer: Tokenizer, lengths: list[int], options: EvalOptions, get_filler: Callable[[int], list[int]]
    ) -> None:
        """`get_filler` returns up to that many tokens of the scored text, once the teacher has been prepared."""
        self._tokenizer, self._lengths, self._options, self._get_filler = tokenizer, lengths, options, get_filler
        self.results: list[Retrieval] = []

    def prepare(self, teacher: LoadedModel) -> None:
        options = self._options
        filler = self._tokenizer.remove_special_tokens(self._get_filler(4 * max(self._lengths)))
        self._references = {}
        for length in self._lengths:
            if contexts := build_contexts(self._tokenizer, filler, length, options.retrieval_facts, options.seed):
                self._references[length] = contexts, _score_answers(teacher, contexts, None)
            elif options.retrieval_context:
                raise InputError(f"--retrieval-context {length} is too short for a fact and its question.")
        self._score_model(teacher, list_cache_formats(options, is_teacher=True), True)

    def evaluate(self, student: LoadedModel) -> None:
        self._score_model(student, list_cache_formats(self._options, is_teacher=False), False)

    def _score_model(self, loaded: LoadedModel, cache_formats: list[CacheFormat | None], is_teacher: bool) -> None:
        for cache_format in cache_formats:
            for length, (contexts, expected) in self._references.items():
                actual = expected if is_teacher and not cache_format else _score_answers(loaded, contexts, cache_format)
                ranges = (
                    torch.tensor([depth for item in contexts for depth in item.depths]) * DEPTH_RANGE_COUNT
                ).long()
                by_depth = [
                    DepthAccuracy(
                        (index + 0.5) / DEPTH_RANGE_COUNT,
                        *(float(answers.is_correct[ranges == index].mean()) for answers in (expected, actual)),
                    )
                    for index in ranges.unique().tolist()
                ]
                result = Retrieval(
                    student=loaded.info.name,
                    kv_bits=cache_format.bits if cache_format else None,
                    context=length,
                    answers=len(ranges),
                    teacher_accuracy=float(expected.is_correct.mean()),
                    student_accuracy=float(actual.is_correct.mean()),
                    teacher_loss=float(expected.loss.mean()),
                    student_loss=float(actual.loss.mean()),
                    is_conclusive=float(expected.is_correct.mean()) >= _MIN_TEACHER_ACCURACY,
                    by_depth=by_depth,
                )
                self.results.append(result)
