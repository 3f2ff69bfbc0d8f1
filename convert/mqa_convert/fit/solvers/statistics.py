"""Second moments, norms and errors of hidden states."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mqa_core.errors import RunError

EPSILON = 1e-20


def compute_second_moment(left: Tensor, right: Tensor | None = None) -> Tensor:
    """Return float32 [m, n], the sum of outer products of `left` [..., m] and `right` [..., n] (or `left`)."""
    rows = left.flatten(0, -2)
    return (rows.T @ (rows if right is None else right.flatten(0, -2))).float()


def compute_rms(hidden: Tensor) -> Tensor:
    """Return float32 [..., 1] for `hidden` [..., channels]."""
    return torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32) / hidden.shape[-1] ** 0.5


def compute_relative_error(expected: Tensor, actual: Tensor, min_rms: float) -> Tensor:
    """Both are [..., channels]. The difference is divided by the RMS of `expected`, clamped to `min_rms`."""
    return (expected - actual) / compute_rms(expected).clamp(min=min_rms)


def check_finite(tensors: Iterable[Tensor], location: str) -> None:
    """It waits for the device once, after `tensors` is exhausted."""
    if not torch.cat([torch.stack(tensor.aminmax()).float() for tensor in tensors]).isfinite().all():
        raise RunError(f"A non-finite value appeared in {location}. Nothing was written.")
