"""Repair the sink in the layer that builds it, by sampling the short windows with the largest errors.

Tuning lowers the mean error but leaves a few first tokens with no sink. The easiest way to restore those adds small
false sinks throughout the text. They appear only after the MLP, so this stage trains and validates text there.
"""

from functools import cached_property
from itertools import cycle
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mqa_convert.fit.acceptance import Check
from mqa_convert.fit.calibration.dataset import ALL_ROWS, Batch, Rows
from mqa_convert.fit.layerwise.gradient_tuning import AttentionTuner
from mqa_convert.fit.layerwise.stage import LayerFit, Stage
from mqa_convert.fit.sinks.detection import compute_sink_errors
from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import EPSILON

SinkErrors = dict[Batch, Tensor]  # Each is [windows].


class RepairSinks(Stage):
    def __init__(self, fit: LayerFit) -> None:
        super().__init__(fit)
        self._config, self._sink_rms = fit.config.sinks, fit.first_token.output_rms
        self._errors: WeakKeyDictionary[AttentionWeights, SinkErrors] = WeakKeyDictionary()

    def _measure_sink_errors(self, weights: AttentionWeights) -> SinkErrors:
        if weights not in self._errors:
            problem = self.fit.problem
            tensors, batches = (
                problem.get_tensors(weights),
                problem.calibration.short + problem.calibration.short_validation,
            )
            self._errors[weights] = {
                batch: compute_sink_errors(problem.compute_layer_error(tensors, batch, ALL_ROWS, self._sink_rms))
                for batch in batches
            }
        return self._errors[weights]

    def _sum_excess_error(self, weights: AttentionWeights, batches: list[Batch]) -> float:
        errors = self._measure_sink_errors(weights)
        return float((torch.cat([errors[batch] for batch in batches]) - self._config.tolerance).clamp(min=0).sum())

    def _measure_false_sinks(self, weights: AttentionWeights) -> float:
        """Return the fraction of validation tokens whose error exceeds their own expected norm."""
        problem = self.fit.problem
        return float((problem.compute_layer_error_rms(weights, problem.calibration.validation) > 1).float().mean())

    @cached_property
    def _baseline(self) -> tuple[float, float]:
        """The error and false sinks before the first round, so that the allowed increases do not accumulate."""
        return self.fit.error, self._measure_false_sinks(self.fit.weights)

    def _sample_windows(self, errors: SinkErrors) -> tuple[Batch, Rows]:
        """Sample windows of one batch, with probabilities proportional to their squared errors."""
        generator = self.fit.generator
        odds = {batch: batch_errors.square() + EPSILON for batch, batch_errors in errors.items()}
        batch = [*odds][torch.multinomial(torch.stack([*map(torch.sum, odds.values())]), 1, generator=generator)]
        window_count, length = batch.ids.shape
        sample_count = min(window_count, self._config.sample_tokens // length)
        return batch, torch.multinomial(odds[batch], sample_count, generator=generator)

    def is_needed(self) -> bool:
        fit = self.fit
        if not (fit.first_token.builds_sink and self.was_accepted):
            return False
        return bool(self._sum_excess_error(fit.weights, fit.problem.calibration.short))

    def propose_weights(self) -> AttentionWeights:
        config, problem, weights = self._config, self.fit.problem, self.fit.weights
        errors = {batch: self._measure_sink_errors(weights)[batch].clone() for batch in problem.calibration.short}
        tuner = AttentionTuner(problem, weights, config.repair_steps, self.fit.config.layer_tuning.learning_rate)
        text = cycle(problem.calibration.text)
        for step in range(config.repair_steps):
            for _ in range(config.samples_per_step):
                batch, rows = self._sample_windows(errors)
                with torch.enable_grad():
                    error = problem.compute_layer_error(problem.get_tensors(tuner.weights), batch, rows, self._sink_rms)
                error.backward(config.sample_weight * error)
                errors[batch][rows] = compute_sink_errors(error).nan_to_num(0, 0)  # A diverged round is rejected.
            if step % config.text_step_interval == 0:
                tuner.backward_layer_error(next(text))
            tuner.step()
        return tuner.get_result()

    def get_checks(self, candidate: AttentionWeights) -> list[Check]:
        config, problem = self._config, self.fit.problem
        batches = problem.calibration.short + problem.calibration.short_validation
        error, false_sinks = self._baseline
        return [
            Check(
                "error",
                self.fit.error,
                problem.compute_validation_error(candidate),
                (1 + config.max_error_increase) * error,
            ),
            Check(
                "sink error",
                self._sum_excess_error(self.fit.weights, batches),
                self._sum_excess_error(candidate, batches),
            ),
            Check(
                "false sinks",
                false_sinks,
                self._measure_false_sinks(candidate),
                false_sinks + config.max_false_sink_increase,
            ),
        ]
