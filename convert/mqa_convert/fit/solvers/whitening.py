"""The change of basis in which a layer is fitted."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import EPSILON, check_finite, compute_second_moment


def _compute_damped_sqrt(moment: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Return the symmetric square root of the damped `moment` [n, n], and its inverse."""
    eigenvalues, eigenvectors = torch.linalg.eigh(moment)
    eigenvalues = eigenvalues.clamp(min=0)
    roots = (eigenvalues + (damping * eigenvalues.mean()).clamp(min=EPSILON)).sqrt()
    return (eigenvectors * roots) @ eigenvectors.T, (eigenvectors / roots) @ eigenvectors.T


class InputBasis:
    """Whitens the inputs of projections. Every `hidden` is [..., hidden]."""

    def __init__(self, samples: Iterable[Tensor], has_bias: bool, damping: float, location: str) -> None:
        """With `has_bias`, the inputs are also centered, and the last column of each matrix absorbs their mean."""
        total, moment, token_count = torch.zeros(()), torch.zeros(()), 0
        for hidden in samples:
            total = total + (hidden.flatten(0, -2).sum(0, dtype=torch.float32) if has_bias else 0)
            moment, token_count = moment + compute_second_moment(hidden), token_count + hidden[..., 0].numel()
        check_finite([moment], location)
        self._mean = total / token_count if has_bias else None
        covariance = moment / token_count - (0 if self._mean is None else self._mean.outer(self._mean))
        self._sqrt, self._inverse_sqrt = _compute_damped_sqrt(covariance, damping)
        self._input_transform = self._inverse_sqrt.to(hidden.dtype)  # Weights are transformed in float32.

    def whiten_inputs(self, hidden: Tensor) -> Tensor:
        return (hidden if self._mean is None else (hidden - self._mean).to(hidden.dtype)) @ self._input_transform

    def whiten_projection(self, matrix: Tensor) -> Tensor:
        if self._mean is None:
            return matrix @ self._sqrt
        weight, bias = matrix[:, :-1], matrix[:, -1]
        return torch.column_stack([weight @ self._sqrt, bias + weight @ self._mean])

    def unwhiten_projection(self, matrix: Tensor) -> Tensor:
        if self._mean is None:
            return matrix @ self._inverse_sqrt
        weight = matrix[:, :-1] @ self._inverse_sqrt
        return torch.column_stack([weight, matrix[:, -1] - weight @ self._mean])


class Whitening:
    """Whitens the inputs and weights the outputs by the root of the Fisher information.

    In this basis, squared error approximates the KL of the predictions, and one learning rate suits every direction.
    """

    def __init__(
        self, query_basis: InputBasis, key_basis: InputBasis, fisher: Tensor, damping: float, dtype: torch.dtype
    ) -> None:
        """`key_basis` is also that of the values. It differs from `query_basis` in cross-attention."""
        self.query_basis, self.key_basis = query_basis, key_basis
        self._fisher_sqrt, self._fisher_inverse_sqrt = _compute_damped_sqrt(fisher, damping)
        self._output_transform = self._fisher_sqrt.to(dtype)
        self._inverse_output_transform = self._fisher_inverse_sqrt.to(dtype)

    def whiten_outputs(self, hidden: Tensor) -> Tensor:
        return hidden @ self._output_transform

    def unwhiten_outputs(self, hidden: Tensor) -> Tensor:
        return hidden @ self._inverse_output_transform

    def whiten_weights(self, weights: AttentionWeights) -> AttentionWeights:
        query, key = self.query_basis.whiten_projection, self.key_basis.whiten_projection
        return weights.transform_matrices(query, key, self._fisher_sqrt.matmul)

    def unwhiten_weights(self, weights: AttentionWeights) -> AttentionWeights:
        query, key = self.query_basis.unwhiten_projection, self.key_basis.unwhiten_projection
        return weights.transform_matrices(query, key, self._fisher_inverse_sqrt.matmul)
