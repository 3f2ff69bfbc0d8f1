"""The distillation loss and its gradient, computed in chunks from the final hidden states."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mqa_core.modeling.lm_head import LMHead
from mqa_core.runtime.compilation import compile_if

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Objective:
    """(1 - w) * T^2 * KL(teacher || student) at temperature T, plus w * cross-entropy."""

    temperature: float = 1.0
    cross_entropy_weight: float = 0.0
    use_compile: bool = False


def _compute_chunk_loss(
    teacher_logits: Tensor, logits: Tensor, targets: Tensor, token_weights: Tensor, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Return the weighted loss and its gradient in `logits` [tokens, vocabulary]. The others are [tokens]."""
    temperature, weight = objective.temperature, objective.cross_entropy_weight
    expected = (teacher_logits if temperature == 1 else teacher_logits / temperature).log_softmax(-1)
    actual = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    probabilities = expected.exp()
    # In place, to avoid more buffers of this size.
    losses = expected.sub_(actual).mul_(probabilities).sum(1) * temperature**2 * (1 - weight)
    gradient = actual.exp_().sub_(probabilities)
    if temperature * (1 - weight) != 1:
        gradient *= temperature * (1 - weight)
    if weight:
        log_probabilities = logits.log_softmax(-1)
        losses -= weight * log_probabilities.gather(1, targets[:, None])[:, 0]
        gradient.add_(log_probabilities.exp_(), alpha=weight)
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -weight))
    return (losses * token_weights).sum(), gradient.mul_(token_weights[:, None])


def _differentiate_chunk(
    hidden: Tensor,
    head: LMHead,
    teacher_hidden: Tensor,
    teacher_head: LMHead,
    targets: Tensor,
    token_weights: Tensor,
    target_penalties: Tensor,
    objective: Objective,
) -> tuple[Tensor, Tensor]:
    """Return the loss and its gradient in the output of the head's linear map, [tokens, vocabulary]."""
    logits, teacher_logits = head.compute_logits(hidden), teacher_head.compute_logits(teacher_hidden)
    teacher_logits.scatter_add_(1, targets[:, None], -target_penalties[:, None])
    loss, gradient = _compute_chunk_loss(teacher_logits, logits, targets, token_weights, objective)
    if head.soft_cap:
        gradient *= 1 - (logits / head.soft_cap).square()
    return loss, (gradient if head.scale == 1 else gradient * head.scale).to(head.weight.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are computed in the forward pass, while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *constants: Any) -> Tensor:
        head, teacher_hidden, teacher_head, targets, token_weights, target_penalties, objective = constants
        _, needs_weight_gradient, needs_bias_gradient = ctx.needs_input_grad[:3]
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if needs_weight_gradient else None
        bias_gradient = weight.new_zeros(len(weight)) if needs_bias_gradient else None
        differentiate, hidden = compile_if(objective.use_compile, _differentiate_chunk), hidden.detach()
        for chunk in head.iterate_chunks(len(hidden)):
            chunk_loss, gradient = differentiate(
                hidden[chunk],
                head,
                teacher_hidden[chunk],
                teacher_head,
                targets[chunk],
                token_weights[chunk],
                target_penalties[chunk],
                objective,
            )
            loss += chunk_loss
            hidden_gradient[chunk] = gradient @ weight
            if weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[chunk].to(weight.dtype))
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
        ctx.gradients = hidden_gradient, weight_gradient, bias_gradient
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if gradient is None else gradient.mul_(grad_output) for gradient in gradients), *[None] * 7)


def compute_distillation_loss(
    hidden: Tensor,
    head: LMHead,
    teacher_hidden: Tensor,
    teacher_head: LMHead,
    targets: Tensor,
    objective: Objective,
    token_weights: Tensor | None = None,
    target_penalties: Tensor | None = None,
) -> Tensor:
    """Sum the loss over the `targets` [...] that are not IGNORE_INDEX, times `token_weights` [...].

    `target_penalties` [...] are subtracted from the teacher's logits of the `targets`. Hidden states are [..., hidden].
    With all other tensors on the CPU, nothing waits for the device.
    """
    weights = torch.ones(targets.shape) if token_weights is None else token_weights
    indices = ((targets != IGNORE_INDEX) & (weights != 0)).flatten().nonzero()[:, 0]
    penalties = torch.zeros(targets.shape) if target_penalties is None else target_penalties
    indices, targets, weights, penalties = (
        tensor.to(hidden.device, non_blocking=True)
        for tensor in (indices, *(values.flatten()[indices] for values in (targets, weights, penalties)))
    )
    hidden, teacher_hidden = hidden.flatten(0, -2), teacher_hidden.flatten(0, -2)
    if len(indices) < len(hidden):
        hidden, teacher_hidden = hidden.index_select(0, indices), teacher_hidden.index_select(0, indices)
    return _ChunkedLoss.apply(
        hidden, head.weight, head.bias, head, teacher_hidden, teacher_head, targets, weights, penalties, objective
    )
