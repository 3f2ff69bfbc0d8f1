"""Find the layers that build a sink, and measure the error of a sink."""

from typing import NamedTuple

from torch import Tensor

from mqa_convert.fit.calibration.dataset import CalibrationSet
from mqa_convert.fit.config import SinkConfig
from mqa_convert.fit.execution.activations import StatesByBatch
from mqa_convert.fit.solvers.statistics import compute_rms


class FirstTokenStats(NamedTuple):
    """What one of the teacher's layers does to the median first token."""

    output_rms: float
    norm_increased: bool
    builds_sink: bool


def compute_median_rms(hidden: Tensor) -> float:
    """`hidden` is [..., hidden]."""
    return float(compute_rms(hidden).median())


def compute_first_token_stats(
    inputs: StatesByBatch, outputs: StatesByBatch, calibration: CalibrationSet, config: SinkConfig
) -> FirstTokenStats:
    first_tokens = calibration.short_validation[0]
    output_rms = compute_median_rms(outputs[first_tokens])
    # The minimum, since a window of padding or of one repeated token consists of sinks.
    text_rms = min(compute_median_rms(outputs[batch]) for batch in calibration.text + calibration.validation)
    norm_increased = output_rms > config.min_norm_growth * compute_median_rms(inputs[first_tokens])
    return FirstTokenStats(output_rms, norm_increased, norm_increased and output_rms > config.min_norm_ratio * text_rms)


def compute_sink_errors(relative_error: Tensor) -> Tensor:
    """Return [windows], the largest RMS in each window of `relative_error` [windows, length, hidden].

    With an error that is relative to at least a sink's RMS, a lost sink and a false one both give about 1.
    """
    return compute_rms(relative_error.detach()).amax((1, 2)).cpu()
