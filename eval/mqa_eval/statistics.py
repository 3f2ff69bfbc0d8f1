"""Accumulate token metrics into a Score."""

import heapq
import math
import re
import sys
from array import array
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mqa_core.data.windows import ScoringWindow
from mqa_core.errors import RunError
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.training.token_metrics import TokenMetrics
from mqa_eval.results import PositionDrift, Score, WindowDrift

_WORST_WINDOW_COUNT = 3
_WORD_END = re.compile(r"\S\s")


def compute_ratio_interval(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """Return the 95% t interval on sum(totals) / sum(counts). Each entry is an independent window or document."""
    if len(counts) < 2:
        return None
    ratio = totals.sum() / counts.sum()
    error = np.std(totals - ratio * counts, ddof=1) / counts.mean() / math.sqrt(len(counts))
    margin = error * stdtrit(len(counts) - 1, 0.975)  # scipy.stats.t.ppf, without the import time of scipy.stats.
    return float(ratio - margin), float(ratio + margin)


def _compute_finite_exp(nats: float) -> float:
    """JSON has no infinity, and text without spaces has astronomical word perplexity."""
    return math.exp(min(nats, math.floor(math.log(sys.float_info.max / 100))))


class MetricAccumulator:
    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self._tokenizer = tokenizer
        self._sums = np.zeros(len(TokenMetrics._fields))
        self._byte_count = self._word_count = self._assistant_tokens = 0
        self._assistant_drift = 0.0
        self._kl, self._window_drift, self._window_tokens = array("f"), array("d"), array("d")
        self._position_sums, self._position_tokens = np.zeros((2, seq_len)), np.zeros(seq_len)
        self._worst_windows: list[WindowDrift] = []

    def add_window(self, window: ScoringWindow, metrics: TokenMetrics) -> None:
        drift = metrics.drift.numpy()
        self._sums += [float(values.sum()) for values in metrics]
        if window.assistant_mask:
            assistant_drift = drift[window.assistant_mask[window.first_scored_index :]]
            self._assistant_drift += float(assistant_drift.sum())
            self._assistant_tokens += len(assistant_drift)
        self._kl.extend(metrics.kl.tolist())
        self._position_sums[:, window.first_scored_index : len(window.ids)] += [drift, metrics.student_loss.numpy()]
        self._position_tokens[window.first_scored_index : len(window.ids)] += 1
        text, context = (self._tokenizer.decode(ids) for ids in (window.ids, window.ids[: window.first_scored_index]))
        self._byte_count += len(text.encode()) - len(context.encode())
        self._word_count += len(_WORD_END.findall(text)) - len(_WORD_END.findall(context))
        entry = WindowDrift(len(self._window_drift), float(drift.mean()), text)
        self._worst_windows = heapq.nlargest(
            _WORST_WINDOW_COUNT, [*self._worst_windows, entry], key=lambda item: item.drift
        )
        self._window_drift.append(drift.sum())
        self._window_tokens.append(len(drift))

    def _compute_drift_by_position(self) -> list[PositionDrift]:
        """In ranges that double in width, since the first few positions differ most."""
        ranges = []
        for power in range(len(self._position_tokens).bit_length()):
            span = slice(2**power, min(2 ** (power + 1), len(self._position_tokens)))
            if tokens := self._position_tokens[span].sum():
                drift, loss = (self._position_sums[:, span].sum(1) / tokens).tolist()
                ranges.append(PositionDrift(span.start, span.stop - 1, drift, loss))
        return ranges

    def build_score(self, student: str, text: str, **other_fields: Any) -> Score:
        if not np.isfinite(self._sums).all():
            raise RunError(f"The teacher or {student} gives non-finite logits on {text}. Check its weights.")
        teacher_loss, student_loss, kl, agreement, *_ = self._sums.tolist()
        tokens = len(self._kl)
        drift = (student_loss - teacher_loss) / tokens
        window_drift, window_tokens = np.asarray(self._window_drift), np.asarray(self._window_tokens)
        return Score(
            student=student,
            text=text,
            tokens=tokens,
            windows=len(window_tokens),
            teacher_perplexity=_compute_finite_exp(teacher_loss / tokens),
            student_perplexity=_compute_finite_exp(student_loss / tokens),
            drift=drift,
            drift_percent=100 * (_compute_finite_exp(drift) - 1),
            drift_interval=compute_ratio_interval(window_drift, window_tokens),
            mean_kl=kl / tokens,
            p99_kl=float(np.quantile(self._kl, 0.99)),
            top1_agreement=agreement / tokens,
            teacher_bits_per_byte=teacher_loss / math.log(2) / self._byte_count if self._byte_count > 0 else None,
            student_bits_per_byte=student_loss / math.log(2) / self._byte_count if self._byte_count > 0 else None,
            teacher_word_perplexity=_compute_finite_exp(teacher_loss / self._word_count)
            if self._word_count > 0
            else None,
            student_word_perplexity=_compute_finite_exp(student_loss / self._word_count)
            if self._word_count > 0
            else None,
            median_window_drift=float(np.median(window_drift / window_tokens)),
            worst_windows=self._worst_windows,
            drift_by_position=self._compute_drift_by_position(),
            assistant_tokens=self._assistant_tokens,
            assistant_drift=self._assistant_drift / self._assistant_tokens if self._assistant_tokens else None,
            **other_fields,
        )
