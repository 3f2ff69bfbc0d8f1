"""Merge values. Any invertible matrix can move from V into O, so a group keeps its principal components."""

import torch
from torch import Tensor

from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import EPSILON


class ValueMerger:
    """Every `groups` is [groups, members] of KV head indices."""

    def __init__(self, weights: AttentionWeights, importance: Tensor) -> None:
        """`importance` [KV heads] is the loss per unit of squared error in each head's contribution to the output."""
        kv_heads, head_dim = weights.kv_heads, weights.head_dim
        self._head_dim = head_dim
        self._gate = None if weights.gate is None else weights.gate.unflatten(0, (kv_heads, -1, head_dim))
        # [hidden, KV heads, query heads per KV head, d]
        self._output_columns = weights.output[:, : len(weights.query)].unflatten(1, (kv_heads, -1, head_dim))
        metric = torch.einsum("ekqd,ekqc->kdc", self._output_columns, self._output_columns) * importance[:, None, None]
        damping = 1e-5 * metric.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + EPSILON
        self._metric_roots = torch.linalg.cholesky(metric + damping * torch.eye(head_dim).to(metric), upper=True)
        self._values = self._metric_roots @ weights.value.unflatten(0, (kv_heads, -1))  # [KV heads, d, inputs]
        rows = self._values.flatten(0, 1)
        # A GPU decomposes matrices of this size one by one, several times more slowly than a CPU. In float32, the
        # decomposition can fail to converge when pruned heads give many zero rows.
        self._gram = (rows @ rows.T).cpu().double().view(kv_heads, head_dim, kv_heads, head_dim).transpose(1, 2)

    def _get_group_grams(self, groups: Tensor) -> Tensor:
        """Return [groups, members * d, members * d]."""
        return self._gram[groups[:, :, None], groups[:, None, :]].transpose(2, 3).flatten(3).flatten(1, 2)

    def compute_merge_cost(self, groups: Tensor) -> Tensor:
        """Return [groups], the fraction of all value energy that merging at rank d would lose."""
        eigenvalues = torch.linalg.eigvalsh(self._get_group_grams(groups)).to(self._values)
        return eigenvalues[:, : -self._head_dim].sum(1) / self._values.square().sum().clamp(min=EPSILON)

    def merge(self, groups: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the value [groups * rank, inputs], output [hidden, query heads * rank] and gate matrices."""
        eigenvalues, eigenvectors = (part.to(self._values) for part in torch.linalg.eigh(self._get_group_grams(groups)))
        balance = eigenvalues[:, None, -rank:].clamp(min=1e-6 * eigenvalues[:, None, -1:] + EPSILON) ** 0.25
        components = eigenvectors[..., -rank:]  # [groups, members * d, rank]
        value = (components / balance).mT @ self._values[groups].flatten(1, 2)
        scaled_components = (components * balance).unflatten(1, (groups.shape[1], -1))
        reconstruction_matrix = torch.linalg.solve(self._metric_roots[groups], scaled_components)
        output = torch.einsum("egmqd,gmdc->egmqc", self._output_columns[:, groups], reconstruction_matrix)
        if self._gate is None:
            return value.flatten(0, 1), output.flatten(1), None
        # A gate does not commute with the new basis, so each new channel gets the mean gate of those that it feeds.
        weights = reconstruction_matrix.square() / (reconstruction_matrix.square().sum(2, keepdim=True) + EPSILON)
        gate = torch.einsum("gmdc,gmqdi->gmqci", weights, self._gate[groups])
        return value.flatten(0, 1), output.flatten(1), gate.flatten(0, 3)
