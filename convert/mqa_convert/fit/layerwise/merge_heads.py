"""Initialize the student's attention in closed form, from the weights and their sensitivity."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mqa_convert.fit.config import MergeConfig
from mqa_convert.fit.solvers.attention_weights import AttentionWeights, RopeLayout, Sensitivity
from mqa_convert.fit.solvers.grouping import partition_heads
from mqa_convert.fit.solvers.keys import KeyMerger
from mqa_convert.fit.solvers.norms import Linearization, RmsNorms
from mqa_convert.fit.solvers.statistics import EPSILON
from mqa_convert.fit.solvers.values import ValueMerger


class MergeTarget(NamedTuple):
    kv_heads: int
    rope: RopeLayout  # It also gives the target's head_dim.
    logit_correction: float  # The source's softmax scale over the target's.


def _compute_importance(sensitivity: Tensor, consumer: Tensor, minimum: float) -> Tensor:
    """Return `sensitivity` [KV heads] per squared norm of the `consumer` [heads * d, ...] rows, scaled to mean 1."""
    ratio = sensitivity / consumer.reshape(len(sensitivity), -1).square().sum(1).clamp(min=EPSILON)
    return ratio / ratio.mean().clamp(min=EPSILON) + minimum


def _average_heads(matrix: Tensor, groups: Tensor) -> Tensor:
    return matrix.view(groups.numel(), -1)[groups].mean(1).view(-1, matrix.shape[1])


def _pad_channels(matrix: Tensor, width_factor: int) -> Tensor:
    """Move row j of `matrix` [heads * d, inputs] to row `width_factor` * j, which has the same RoPE frequency."""
    return torch.nn.functional.pad(matrix[:, None], (0, 0, 0, width_factor - 1)).flatten(0, 1)


def merge_heads(
    weights: AttentionWeights, sensitivity: Sensitivity, target: MergeTarget, config: MergeConfig
) -> AttentionWeights:
    """Query heads are reordered by group."""
    kv_heads, width_factor = target.kv_heads, target.rope.channels.numel() // weights.head_dim
    key_importance = _compute_importance(sensitivity.keys, weights.query, config.min_importance)
    output_rows = weights.output.T[: len(weights.query)]
    keys = KeyMerger(weights, key_importance**config.key_importance_exponent)
    values = ValueMerger(weights, _compute_importance(sensitivity.values, output_rows, config.min_importance))
    groups = torch.arange(weights.kv_heads).view(kv_heads, -1)
    if kv_heads > 1:
        pairs = torch.combinations(groups.flatten())
        cost = torch.zeros(weights.kv_heads, weights.kv_heads)
        cost[pairs[:, 0], pairs[:, 1]] = (keys.compute_merge_cost(pairs) + values.compute_merge_cost(pairs)).cpu()
        groups = partition_heads(cost + cost.T, kv_heads)
    query, key = keys.merge(groups, target.rope, config.relative_distances, config.als_iteration_count)
    value, output, gate = values.merge(groups, width_factor * weights.head_dim)
    output_bias = weights.output[:, len(weights.query) :]
    return AttentionWeights(
        query * target.logit_correction, key, value, torch.cat([output, output_bias], 1), groups, target.rope, gate
    )


def list_averaged_candidates(weights: AttentionWeights, merged: AttentionWeights) -> list[AttentionWeights]:
    """A norm, a gate or a clip does not commute with a change of basis, so a mean of `weights` may beat `merged`.

    The result is ordered from the most transformed candidate to the least.
    """
    groups, width_factor = merged.groups, merged.head_dim // weights.head_dim
    reordered_query = weights.query.view(weights.kv_heads, -1)[groups].view_as(weights.query)
    averaged = replace(
        merged,
        query=_pad_channels(reordered_query, width_factor),
        key=_pad_channels(_average_heads(weights.key, groups), width_factor),
        norm_gains=(),
    )
    if width_factor > 1:
        return [averaged]
    adjacent_groups = torch.arange(weights.kv_heads).view_as(groups)
    pooled_key, pooled_value = (_average_heads(matrix, adjacent_groups) for matrix in (weights.key, weights.value))
    return [averaged, replace(weights, key=pooled_key, value=pooled_value, groups=adjacent_groups)]


def merge_normalized_heads(
    weights: AttentionWeights,
    norms: RmsNorms,
    inputs: Tensor,
    sensitivity: Sensitivity,
    target: MergeTarget,
    config: MergeConfig,
) -> AttentionWeights:
    """Merge the linear maps that approximate the normalized heads on `inputs` [tokens, inputs], and add new norms."""
    linearization = Linearization(weights, norms, inputs)
    merged = merge_heads(linearization.weights, linearization.rescale(sensitivity), target, config)
    return linearization.restore_norms(merged, config.norm_step_count)
