"""Keep the sinks during end-to-end tuning, whose text has too few first tokens to preserve them."""

import torch
from torch import Tensor

from mqa_convert.fit.acceptance import Check
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.end_to_end.tuner import EndToEndTuner
from mqa_convert.fit.sinks.detection import compute_median_rms, compute_sink_errors
from mqa_convert.fit.solvers.statistics import compute_relative_error


def measure_sink_change(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Return the largest sink error. Each list has [windows, length, hidden] states, the first of length 1."""
    sink_rms = compute_median_rms(expected[0])
    errors = [compute_relative_error(old, new, sink_rms) for old, new in zip(expected, actual, strict=True)]
    return float(torch.cat(list(map(compute_sink_errors, errors))).max())


class SinkRollback:
    def __init__(self, context: FitContext, tuner: EndToEndTuner, sink_layer_count: int) -> None:
        self._context, self._tuner, self._layer_count = context, tuner, sink_layer_count
        self._expected = self._run_monitors()

    def _run_monitors(self) -> list[Tensor]:
        return self._tuner.run_layers(self._context.calibration.sink_monitors, self._layer_count)

    def measure_change(self) -> Check:
        change = measure_sink_change(self._expected, self._run_monitors())
        return Check("sink change", 0.0, change, self._context.config.sinks.tolerance)

    def _check_sinks(self) -> bool:
        return self._context.log.accept_if_passed(self._tuner.frozen_layer_count, "keep_sinks", [self.measure_change()])

    def roll_back_on_regression(self) -> None:
        """Restore the lowest layers to the previous check and freeze them, one by one, until the sinks are back."""
        tuner = self._tuner
        while tuner.frozen_layer_count < self._layer_count and not self._check_sinks():
            tuner.restore_snapshot(tuner.frozen_layer_count)
            tuner.frozen_layer_count += 1
        for layer_index in range(tuner.frozen_layer_count, self._layer_count):
            tuner.save_snapshot(layer_index)
