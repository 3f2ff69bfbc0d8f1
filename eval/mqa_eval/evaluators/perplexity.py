"""Run the teacher once, cache its final hidden states on disk, and score each student against them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, starmap

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mqa_core.checkpoint.lineage import read_training_text_ids
from mqa_core.data.corpus import Corpus
from mqa_core.data.windows import ScoringWindow, batch_windows
from mqa_core.errors import InputError
from mqa_core.modeling.cache_quantization import CacheFormat
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import list_first_positions
from mqa_core.modeling.tokenizer import PairTokenizer, Tokenizer
from mqa_core.reporting import create_progress_bar
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_core.storage.tensor_cache import TensorCache
from mqa_core.training.token_metrics import TokenMetrics, compute_token_metrics
from mqa_eval.evaluators.base import LoadedModel, list_cache_formats
from mqa_eval.hidden_states import run_model
from mqa_eval.options import EvalOptions
from mqa_eval.results import Score
from mqa_eval.statistics import MetricAccumulator
from mqa_eval.texts import EvaluationText, open_pairs, open_text, sample_evaluation_text

_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 1024, 8192


def _compute_scored_states(
    loaded: LoadedModel, batch: list[ScoringWindow], first_position: int, cache_format: CacheFormat | None = None
) -> Tensor:
    """Return the [tokens, hidden] states that predict the scored tokens. Padding at the end affects none of them."""
    hidden = run_model(
        loaded, pad_sequence([torch.tensor(window.ids) for window in batch], True), cache_format, first_position
    )
    pairs = zip(hidden, batch, strict=True)
    return torch.cat([states[window.first_scored_index - 1 : len(window.ids) - 1] for states, window in pairs])


class _TeacherReference:
    """The teacher's hidden states on one text. Memory does not grow with the text."""

    def __init__(
        self, teacher: LoadedModel, text: EvaluationText, batch_size: int, cache: TensorCache, first_position: int
    ) -> None:
        self.first_position = first_position
        self.text, self._cache, self._head = text, cache, LMHead.from_model(teacher.model)
        self._batch_count = self._token_count = 0
        allow_padding = teacher.model.device.type != "cpu" or teacher.model.config.is_encoder_decoder
        with create_progress_bar(f"Teacher on {text.name}", unit="token") as bar:
            for index, batch in enumerate(batch_windows(text.windows, batch_size, allow_padding)):
                cache[self, "hidden", index] = hidden = _compute_scored_states(teacher, batch, first_position)
                encoded = json.dumps([list(vars(window).values()) for window in batch]).encode()
                cache[self, "windows", index] = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
                self._batch_count, self._token_count = index + 1, self._token_count + len(hidden)
                bar.update(len(hidden))

    def iterate_batches(self) -> Iterator[list[ScoringWindow]]:
        for index in range(self._batch_count):
            yield list(starmap(ScoringWindow, json.loads(self._cache[self, "windows", index].cpu().numpy().tobytes())))

    def iterate_metrics(
        self, student: LoadedModel | None, cache_format: CacheFormat | None
    ) -> Iterator[tuple[ScoringWindow, TokenMetrics]]:
        """With no `student`, the teacher is scored against itself."""
        head, name = (LMHead.from_model(student.model), student.info.name) if student else (self._head, "Teacher")
        with create_progress_bar(f"{name} on {self.text.name}", total=self._token_count, unit="token") as bar:
            for index, batch in enumerate(self.iterate_batches()):
                targets = [torch.tensor(window.ids[window.first_scored_index :]) for window in batch]
                expected = self._cache[self, "hidden", index]
                actual = (
                    _compute_scored_states(student, batch, self.first_position, cache_format) if student else expected
                )
                with use_onednn_matmul(expected.device, expected.dtype):
                    metrics = torch.stack(compute_token_metrics(self._head, expected, head, actual, torch.cat(targets)))
                for window, part in zip(batch, metrics.split(list(map(len, targets)), 1), strict=True):
                    yield window, TokenMetrics(*part)
                bar.update(len(expected))


class PerplexityEvaluator:
    def __init__(
        self, corpora: list[Corpus], tokenizer: Tokenizer, seq_len: int, options: EvalOptions, cache: TensorCache
    ) -> None:
        if (options.stride or 0) > seq_len:
            raise InputError(f"--stride {options.stride} would skip text: it is beyond --seq-len {seq_len}.")
        self._tokenizer, self._seq_len, self._options, self._cache = tokenizer, seq_len, options, cache
        self.stride = min(options.stride or seq_len, seq_len - len(tokenizer.bos_prefix))
        self._texts = [open_text(corpus, tokenizer, seq_len, self.stride, options.max_tokens) for corpus in corpora]
        self.scores: list[Score] = []

    def prepare(self, teacher: LoadedModel) -> None:
        model, options = teacher.model, self._options
        batch_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        batch_size = options.batch_size or max(1, batch_tokens // self._seq_len)
        texts = self._texts or [
            sample_evaluation_text(model, self._tokenizer, self._seq_len, options.max_tokens, options.seed)
        ]
        if self._texts and isinstance(tokenizer := self._tokenizer, PairTokenizer):
            corpora = [text.corpus for text in texts if text.corpus]
            texts = [
                open_pairs(item, model, tokenizer, self._seq_len, options.max_tokens, options.seed) for item in corpora
            ]
        self._references: list[_TeacherReference] = []
        for text in texts:
            for first_position in list_first_positions(model.config):
                self._references.append(_TeacherReference(teacher, text, batch_size, self._cache, first_position))
                text = replace(text, windows=chain.from_iterable(self._references[-1].iterate_batches()))
        for cache_format in list_cache_formats(options, is_teacher=True):
            self._score_texts(teacher, teacher if cache_format else None, cache_format)

    def evaluate(self, student: LoadedModel) -> None:
        for cache_format in list_cache_formats(self._options, is_teacher=False):
            self._score_texts(student, student, cache_format)

    def get_tokens(self, token_count: int) -> list[int]:
        """Return the start of the first text, or of its sources."""
        windows = chain.from_iterable(self._references[0].iterate_batches())
        has_sources = self._tokenizer.is_encoder_decoder
        parts = (
            item.ids[: item.first_scored_index] if has_sources else item.ids[item.first_scored_index :]
            for item in windows
        )
        return list(islice(chain.from_iterable(parts), token_count))

    def _score_texts(self, loaded: LoadedModel, student: LoadedModel | None, cache_format: CacheFormat | None) -> None:
        training_text_ids, cache_bytes = read_training_text_ids(loaded.source), loaded.info.cache_bytes_per_token
        if cache_format:
            cache_bytes = round(sum(loaded.cache_layout.values_per_token) * cache_format.bytes_per_value)
        for reference in self._references:
            accumulator, corpus = MetricAccumulator(self._tokenizer, self._seq_len), reference.text.corpus
            for window, metrics in reference.iterate_metrics(student, cache_format):
                accumulator.add_window(window, metrics)
            score = accumulator.build_score(
                loaded.info.name,
                reference.text.name,
                split=corpus.split if corpus else None,
                has_long_rope=reference.first_position > 0,
                fitted_on_text=bool(corpus and training_text_ids and training_text_ids & corpus.text_ids),
                kv_bits=cache_format.bits if cache_format else None,
                cache_bytes_per_token=cache_bytes,
            )
            self.scores.append(score)
