"""Merge heads that have RMS norms: replace the norms by linear maps, and afterwards choose new ones.

A norm fixes the size of every head, and only its gains, which the heads may share, can change that. A merge leaves
heads of different sizes, so the scale that each RoPE pair can trade between Q and K must even them out.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mqa_convert.fit.solvers.attention_weights import AttentionWeights, RopeLayout, Sensitivity
from mqa_convert.fit.solvers.statistics import EPSILON
from mqa_core.training.lr_schedule import compute_lr_multiplier

_LEARNING_RATE = 0.05
_SCALE_PENALTY = 0.01  # On the squared log scales. It keeps the weights fit for one learning rate, and for 16 bits.


class RmsNorms(NamedTuple):
    # Of Q and K, or none. Each is [d] for a norm on each head, or [heads * d] for one norm over all heads.
    gains: list[Tensor]
    normalizes_values: bool  # For each head, without a gain.


def _compute_head_rms(matrix: Tensor, inputs: Tensor, head_dim: int, spans_heads: bool = False) -> Tensor:
    """Return [tokens, heads]."""
    energies = (inputs @ matrix.T).unflatten(1, (-1, head_dim)).square().mean(2)
    return ((energies.mean(1, keepdim=True).expand_as(energies) if spans_heads else energies) + EPSILON).sqrt()


def _get_linear_scale(rms: Tensor) -> Tensor:
    """Return [heads], the factor that best replaces a division by `rms` [tokens, heads]."""
    return rms.mean(0) / rms.square().mean(0)


def _scale_heads(matrix: Tensor, scales: Tensor) -> Tensor:
    """`scales` has an entry for each head, or for each row."""
    return (matrix.unflatten(0, (len(scales), -1)) * scales[:, None, None]).flatten(0, 1)


def _expand_pairs(rope: RopeLayout, values: Tensor) -> Tensor:
    """[heads, d/2] to [heads * d]."""
    return rope.to_real(torch.complex(values, values)[..., None])[:, 0]


class Linearization:
    """`weights` compute, without norms, about what the source does on `inputs` [tokens, inputs]."""

    def __init__(self, source: AttentionWeights, norms: RmsNorms, inputs: Tensor) -> None:
        head_dim, self._norms, self._inputs = source.head_dim, norms, inputs
        self._spans_heads = any(len(gain) > head_dim for gain in norms.gains)
        query_rms, key_rms = (
            _compute_head_rms(matrix, inputs, head_dim, self._spans_heads) for matrix in (source.query, source.key)
        )
        value_rms = (
            _compute_head_rms(source.value, inputs, head_dim) if norms.normalizes_values else torch.ones_like(key_rms)
        )
        scales = list(map(_get_linear_scale, (query_rms, key_rms, value_rms)))
        # What the linear maps leave out, [tokens, heads]. The new norms should divide by the same.
        self._log_deviations = [(rms * scale).log() for rms, scale in zip((query_rms, key_rms), scales, strict=False)]
        matrices = [_scale_heads(matrix, scale) for matrix, scale in zip(source.matrices, scales, strict=False)]
        self._key_scale, self._value_scale = scales[1:]
        for index, gain in enumerate(norms.gains):
            gains = gain.repeat(len(matrices[index]) // len(gain))
            matrices[index] = _scale_heads(matrices[index], gains)
            if index:
                self._key_scale = self._key_scale * gains.view(-1, head_dim).square().mean(1).sqrt()
        self.weights = source.replace_matrices([*matrices, *source.matrices[3:]])

    def rescale(self, sensitivity: Sensitivity) -> Sensitivity:
        """The gradients were measured before the norms."""
        keys = sensitivity.keys / (self._key_scale.square() + EPSILON)
        return sensitivity._replace(keys=keys, values=sensitivity.values / self._value_scale.square())

    def _solve_scales(self, merged: AttentionWeights, step_count: int) -> tuple[Tensor, list[Tensor]]:
        """Return the factors from K to Q, [KV heads, d/2], and the gains of Q and K, [1 or heads, d/2]."""
        rope, groups, dimensions = merged.rope, merged.groups, (1, 2) if self._spans_heads else (2,)
        energies = [  # [tokens, heads, d/2]
            (self._inputs @ matrix.T).unflatten(1, (-1, merged.head_dim))[..., rope.channels].square().mean(2) + EPSILON
            for matrix in (merged.query, merged.key)
        ]
        query_target, key_target = (
            deviations.unflatten(1, (groups.numel(), -1))[:, groups] for deviations in self._log_deviations
        )
        targets = [query_target.flatten(1), key_target.mean((2, 3))]
        # Initially, every pair has the same energy before its norm.
        base_gains = [energy.mean(0) if self._spans_heads else energy.mean((0, 1))[None] for energy in energies]
        base_gains = [(gain + 1e-4 * gain.mean()).sqrt() if self._norms.gains else gain**0 for gain in base_gains]
        energies = [energy / gain.square() for energy, gain in zip(energies, base_gains, strict=True)]
        log_factors, log_gains = torch.zeros_like(energies[1][0]), list(map(torch.zeros_like, base_gains))
        parameters = [tensor.requires_grad_() for tensor in (log_factors, *(log_gains if self._norms.gains else ()))]
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * compute_lr_multiplier(step, step_count)
            with torch.enable_grad():
                shifts = [log_factors.repeat_interleave(len(merged.query) // len(merged.key), 0), -log_factors]
                loss = _SCALE_PENALTY * torch.cat(parameters).square().mean()
                for energy, shift, log_gain, target in zip(energies, shifts, log_gains, targets, strict=True):
                    log_rms = (energy * (2 * (shift - log_gain)).exp()).mean(dimensions, keepdim=True)[..., 0].log() / 2
                    loss = loss + (log_rms - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        gains = [base * log_gain.detach().exp() for base, log_gain in zip(base_gains, log_gains, strict=True)]
        return log_factors.detach().exp(), gains

    def restore_norms(self, merged: AttentionWeights, step_count: int) -> AttentionWeights:
        """Return weights that compute, with norms, about what `merged` does without."""
        factors, gains = self._solve_scales(merged, step_count)
        rope, group_size = merged.rope, len(merged.query) // len(merged.key)
        query = _scale_heads(merged.query, _expand_pairs(rope, factors.repeat_interleave(group_size, 0) / gains[0]))
        key = _scale_heads(merged.key, _expand_pairs(rope, 1 / (factors * gains[1])))
        output = merged.output.clone()
        if self._norms.normalizes_values:
            scales = _get_linear_scale(_compute_head_rms(merged.value, self._inputs, merged.head_dim))
            output[:, : len(query)] /= scales.repeat_interleave(group_size * merged.head_dim)
        norm_gains = [_expand_pairs(rope, gain) for gain in gains] if self._norms.gains else []
        return replace(merged, query=query, key=key, output=output, norm_gains=norm_gains)
