"""The learning-rate schedule, and the scale of a learning rate relative to a weight."""

from torch import Tensor


def compute_lr_multiplier(step: int, step_count: int, warmup_steps: int = 1) -> float:
    """Return the fraction of the peak rate at `step`, counted from 0: a linear warmup, then a linear decay."""
    return min((step + 1) / warmup_steps, 1 - step / step_count)


def compute_lr_scale(weight: Tensor) -> float:
    """Return RMS / sqrt(inputs) for `weight` [outputs, inputs]. Adam moves all entries of a row at once."""
    weight = weight.detach()[:, :-1]  # The last column may be a bias, which can be far larger.
    return float(weight.float().square().mean().sqrt()) / weight.shape[1] ** 0.5
