"""Refit the output projection by ridge regression around its current value."""

from dataclasses import replace

import torch
from torch import Tensor

from mqa_convert.fit.layerwise.stage import Stage
from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import EPSILON, compute_rms, compute_second_moment


class RefitOutput(Stage):
    def is_needed(self) -> bool:
        return not self.fit.is_converged

    def propose_weights(self) -> AttentionWeights:
        """Use the ridge strength with the lowest validation error."""
        problem, weights = self.fit.problem, self.fit.weights
        tensors, calibration, width = problem.get_tensors(weights), problem.calibration, len(weights.query)
        gram_matrix = weights.output.new_zeros(width, width)
        cross_covariance = weights.output.new_zeros(width, len(weights.output))
        cap = problem.config.error_cap * problem.compute_median_error(weights)
        for batch in calibration.training:
            error = problem.compute_error(tensors, batch)
            token_weight = error.compute_capped_weight(cap).to(problem.dtype)
            features = error.head_outputs * token_weight
            gram_matrix += compute_second_moment(features)
            cross_covariance += compute_second_moment(features, error.residual * token_weight)
        token_count = sum(batch.token_count for batch in calibration.training)
        ridge_unit = gram_matrix.diagonal().mean() * width / token_count + EPSILON
        validation_errors = [problem.compute_error(tensors, batch) for batch in calibration.validation]

        def solve_ridge(strength: float) -> Tensor:
            identity = torch.eye(width).to(gram_matrix)
            return torch.linalg.solve(gram_matrix + strength * ridge_unit * identity, cross_covariance)

        def sum_validation_error(update: Tensor) -> float:
            update = update.to(problem.dtype)
            return sum(
                float((compute_rms(error.residual - error.head_outputs @ update) * error.weight).sum())
                for error in validation_errors
            )

        output = weights.output.clone()
        output[:, :width] += min(map(solve_ridge, problem.config.ridge_strengths), key=sum_validation_error).T
        return replace(weights, output=output)
