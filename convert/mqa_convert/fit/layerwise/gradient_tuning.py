"""Tune one layer's attention weights by gradient descent."""

from functools import partial
from itertools import cycle, islice

import torch

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.layerwise.reconstruction import LayerReconstruction
from mqa_convert.fit.layerwise.stage import LayerFit, Stage
from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import EPSILON, compute_rms
from mqa_core.training.adam import Adam, AdamConfig
from mqa_core.training.lr_schedule import compute_lr_multiplier, compute_lr_scale

_GAIN_LR_MULTIPLIER = 0.2


class AttentionTuner:
    """Tunes a copy of the weights with Adam, at a linearly decaying rate. Gradients accumulate until `step`."""

    def __init__(
        self,
        problem: LayerReconstruction,
        weights: AttentionWeights,
        step_count: int,
        learning_rate: float,
        momentum: float = 0.9,
        query_key_only: bool = False,
    ) -> None:
        self.weights = weights.combine(weights, lambda tensor, _: tensor.clone(memory_format=torch.contiguous_format))
        matrices = self.weights.matrices
        parameter_groups = [
            {"lr_scale": learning_rate * compute_lr_scale(matrix), "params": [matrix.requires_grad_()]}
            for matrix in (matrices[:2] if query_key_only else matrices)
        ]
        # Under norms, only the gains can change how sharp the attention is.
        parameter_groups += [
            {"lr_scale": learning_rate * _GAIN_LR_MULTIPLIER * float(gain.median()), "params": [gain.requires_grad_()]}
            for gain in self.weights.norm_gains
        ]
        self._optimizer = Adam(parameter_groups, AdamConfig(betas=(momentum, 0.99), epsilon=1e-12))
        self._problem, self._step, self._step_count = problem, 0, step_count
        self._error_cap = problem.config.error_cap * problem.compute_median_error(weights)

    def backward_attention_error(self, batch: Batch) -> None:
        problem = self._problem
        with torch.enable_grad():
            error = problem.compute_error(problem.get_tensors(self.weights), batch)
        self._error_cap = self._error_cap.lerp(problem.config.error_cap * error.weighted_rms.median(), 0.1)
        # The gradient of the weighted squared error, written out to save passes over [tokens, hidden].
        weight = error.compute_capped_weight(self._error_cap).square() * problem.calibration.get_batch_weight(batch)
        error.residual.backward(error.residual * weight.to(problem.dtype))

    def backward_layer_error(self, batch: Batch) -> None:
        """After the MLP, a large error is a lost or false sink and not an outlier, so it is damped and not capped."""
        with torch.enable_grad():
            error = self._problem.compute_layer_error(self._problem.get_tensors(self.weights), batch)
        rms = compute_rms(error).clamp(min=EPSILON)
        weight = (self._error_cap / rms / rms.clamp(min=1)).clamp(max=1).sqrt()
        error.backward(error * (weight * self._problem.calibration.get_batch_weight(batch)))

    def step(self) -> None:
        self._optimizer.set_learning_rate(compute_lr_multiplier(self._step, self._step_count))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._step += 1

    def get_result(self) -> AttentionWeights:
        return self.weights.combine(self.weights, lambda tensor, _: tensor.detach())

    def run_epoch(self, batches: list[Batch], generator: torch.Generator) -> AttentionWeights:
        """Take one step on each batch, in random order. Short windows use the error after the MLP."""
        short = set(self._problem.calibration.short)
        for index in torch.randperm(len(batches), generator=generator).tolist():
            backward = self.backward_layer_error if batches[index] in short else self.backward_attention_error
            backward(batches[index])
            self.step()
        return self.get_result()


def backtrack_update(fit: LayerFit, tuned: AttentionWeights) -> AttentionWeights:
    """Shorten the update from `fit.weights`, so that a stage still gains where its learning rate is too high."""
    best, compute_error = tuned, fit.problem.compute_validation_error
    for halving_count in range(1, fit.config.max_halving_count + 1):
        candidate = fit.weights.combine(tuned, partial(torch.lerp, weight=0.5**halving_count))
        if not compute_error(candidate) < compute_error(best):
            break
        best = candidate
    return best


class TuneQueryKey(Stage):
    """The merge weighted all attention scores equally, but few of them matter, and the student's input has changed."""

    def is_needed(self) -> bool:
        return not self.fit.is_converged

    def propose_weights(self) -> AttentionWeights:
        fit, config, text = self.fit, self.fit.config.layer_tuning, self.fit.problem.calibration.text
        median_error = float(fit.problem.compute_median_error(fit.weights))
        learning_rate = config.learning_rate * min(1, median_error / config.full_rate_error)
        tuner = AttentionTuner(fit.problem, fit.weights, len(text), learning_rate, config.query_key_momentum, True)
        return backtrack_update(fit, tuner.run_epoch(text, fit.generator))


class TuneAttention(Stage):
    """Tunes all four projections, on text and on short windows."""

    def is_needed(self) -> bool:
        fit = self.fit
        limit = fit.config.layer_tuning.max_layers_without_improvement
        return fit.layerwise_state.layers_without_improvement < limit or fit.first_token.norm_increased

    def propose_weights(self) -> AttentionWeights:
        fit, config, calibration = self.fit, self.fit.config.layer_tuning, self.fit.problem.calibration
        short_count = max(len(calibration.short), int(config.short_steps_per_text_step * len(calibration.text)))
        batches = [*calibration.text, *islice(cycle(calibration.short), short_count)]
        tuner = AttentionTuner(fit.problem, fit.weights, len(batches), config.learning_rate)
        return backtrack_update(fit, tuner.run_epoch(batches, fit.generator))
