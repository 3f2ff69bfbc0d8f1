"""Merge keys so that the attention scores change least. Inputs are whitened, so a row's squared norm is its energy.

A RoPE pair is one complex number, so a score is the sum over frequencies f of Re(q * conj(k) * exp(i * f * distance)).
In shapes, F is the number of pairs in a source head.
"""

import torch
from torch import Tensor

from mqa_convert.fit.solvers.attention_weights import AttentionWeights, RopeLayout
from mqa_convert.fit.solvers.statistics import EPSILON

_DAMPING = 1e-5


def _compute_energy(rows: Tensor) -> Tensor:
    """Complex [..., inputs] to real [...]."""
    return torch.view_as_real(rows.resolve_conj()).square().sum((-1, -2))


def _append_conjugates(rows: Tensor) -> Tensor:
    """[..., F, inputs] to [..., 2F, inputs]. With the conjugates, non-rotary channels can mix freely."""
    return torch.cat([rows, rows.conj()], -2)


def _solve_damped(gram: Tensor, right_side: Tensor) -> Tensor:
    """`gram` is [..., n, n] and `right_side` [..., n, m]."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1).real
    damped = gram + torch.diag_embed(_DAMPING * (diagonal + 1e-4 * diagonal.mean(-1, keepdim=True)) + EPSILON)
    return torch.linalg.solve_ex(damped, right_side).result  # `solve` synchronizes with the device.


def _compute_phase_correlation(left: Tensor, right: Tensor, distances: tuple[int, ...]) -> Tensor:
    """Return [2 * left, 2 * right] for two lists of frequencies: 1 where their phases agree at all `distances`."""
    left, right = torch.cat([left, -left]), torch.cat([right, -right])
    return torch.stack([1 / (1 - 1j * (right - left[:, None]) * distance) for distance in distances]).mean(0)


class KeyMerger:
    """Every `groups` is [groups, members] of KV head indices."""

    def __init__(self, weights: AttentionWeights, importance: Tensor) -> None:
        """`importance` [KV heads] is the loss per unit of squared error in each head's scores."""
        self._rope, self._scale = weights.rope, importance.sqrt()[:, None, None, None]
        # [KV heads, query heads per KV head, F, inputs]
        self._queries = weights.rope.to_complex(weights.query).unflatten(0, (weights.kv_heads, -1)) * self._scale
        self._keys = weights.rope.to_complex(weights.key)  # [KV heads, F, inputs]
        self._weighted_keys = self._keys * _compute_energy(self._queries).sum(1).sqrt()[..., None]
        self._gram = torch.einsum("afi,bfi->fab", self._weighted_keys, self._weighted_keys.conj())

    def _get_group_grams(self, groups: Tensor) -> Tensor:
        return self._gram[:, groups[:, :, None], groups[:, None, :]]  # [F, groups, members, members]

    def compute_merge_cost(self, groups: Tensor) -> Tensor:
        """Return [groups], the fraction of all key energy that merging each frequency separately would lose."""
        eigenvalues = torch.linalg.eigvalsh(self._get_group_grams(groups))
        return eigenvalues[..., :-1].sum((0, 2)) / _compute_energy(self._weighted_keys).sum().clamp(min=EPSILON)

    def _initialize_keys(self, groups: Tensor, rank: int) -> Tensor:
        """Return [groups, rank * F, inputs]: the top `rank` components of each frequency, merged separately."""
        factors = torch.linalg.eigh(self._get_group_grams(groups)).eigenvectors.flip(-1)[..., :rank]
        return torch.einsum("fgmr,gmfi->gfri", factors.conj(), self._weighted_keys[groups]).flatten(1, 2)

    def merge(
        self, groups: Tensor, target_rope: RopeLayout, distances: tuple[int, ...], iteration_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the query and key matrices, [heads * d, inputs], by alternating least squares.

        `target_rope` has T pairs, a multiple of F, in the same order of frequency.
        """
        source_frequencies, frequencies = self._rope.inverse_frequencies, target_rope.inverse_frequencies
        correlation = _compute_phase_correlation(frequencies, frequencies, distances)
        cross_correlation = _compute_phase_correlation(frequencies, source_frequencies, distances)
        rank = len(frequencies) // len(source_frequencies)
        queries = _append_conjugates(self._queries[groups])  # [groups, members, query heads, 2F, inputs]
        keys = _append_conjugates(self._keys[groups].conj())  # [groups, members, 2F, inputs]
        shared = _append_conjugates(self._initialize_keys(groups, rank).conj())  # [groups, 2T, inputs]
        query_gram = (queries.conj() @ queries.mT).sum(2)

        def solve_query_mixing(shared: Tensor) -> Tensor:
            """Return [groups, members, 2T, 2F], which maps the old queries to the best ones for `shared`."""
            gram, cross = shared.conj() @ shared.mT, shared.conj()[:, None] @ keys.mT
            return _solve_damped((correlation * gram)[:, None], cross_correlation * cross)

        for _ in range(iteration_count):
            mixing = solve_query_mixing(shared)
            overlap = mixing.conj() @ query_gram
            shared = _solve_damped(
                correlation * (overlap @ mixing.mT).sum(1), ((cross_correlation * overlap) @ keys).sum(1)
            )
        pair_count = len(frequencies)
        query = solve_query_mixing(shared)[:, :, None, :pair_count] @ queries / self._scale[groups]
        key = shared[:, :pair_count].conj()
        # Equal norms on both sides suit a single learning rate, and 16-bit or quantized storage.
        balance = ((_compute_energy(query).mean((1, 2)) + EPSILON) / (_compute_energy(key) + EPSILON))[
            ..., None
        ] ** 0.25
        return target_rope.to_real(query / balance[:, None, None]), target_rope.to_real(key * balance)
