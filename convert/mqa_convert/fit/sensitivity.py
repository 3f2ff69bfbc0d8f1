"""Estimate the Fisher information of the teacher's predictions at each attention module."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.fit.execution.layer_runner import LayerGradients
from mqa_convert.fit.execution.sequential import run_backward, run_forward
from mqa_convert.fit.solvers.attention_weights import Sensitivity
from mqa_convert.fit.solvers.statistics import EPSILON, check_finite, compute_rms, compute_second_moment
from mqa_core.architectures.spec import Architecture
from mqa_core.reporting import create_progress_bar
from mqa_core.runtime.seeding import create_generator

_ANSWER_CLIP_QUANTILE = 0.95  # Most tokens of a retrieval window have almost no gradient, so a median does not serve.


def _compute_output_gradient(loader: LayerLoader, batch: Batch, hidden: Tensor, generator: torch.Generator) -> Tensor:
    """Return the gradient at `hidden` [windows, length, hidden] of the log-probabilities of sampled tokens.

    In a retrieval window, only the answers count.
    """
    norm, head = loader.final_norm_and_lm_head
    mask = torch.ones_like(batch.ids, dtype=torch.bool) if batch.target_mask is None else batch.target_mask
    rows = hidden[mask]
    row_gradients = torch.empty_like(rows)
    for chunk in head.iterate_chunks(len(rows)):
        inputs = rows[chunk].requires_grad_()
        sampled = head.sample_tokens(norm(inputs), generator)
        with torch.enable_grad():
            log_likelihood = head.compute_log_probabilities(norm(inputs)).gather(1, sampled[:, None]).sum()
        row_gradients[chunk] = torch.autograd.grad(log_likelihood, inputs)[0]
    gradient = torch.zeros_like(hidden)
    gradient[mask] = row_gradients
    return gradient


def _clip_tokens(gradient: Tensor, ratio: float, quantile: float = 0.5) -> Tensor:
    """Normalize `gradient` [..., channels] so that no token exceeds `ratio` times a `quantile` of the tokens' RMS."""
    rms = compute_rms(gradient)
    return gradient / rms.clamp(min=ratio * float(rms.quantile(quantile, interpolation="lower")) + EPSILON)


def _sum_head_energies(architecture: Architecture, batches: list[LayerGradients], clip_ratio: float | None) -> Tensor:
    """Return [2, KV heads], for keys and values. Position 0 is excluded, since every query attends to the sink."""
    energies = []
    for gradients in batches:
        _, *parts = architecture.split_qkv([gradient[:, 1:].flatten(0, 1).T for gradient in gradients.qkv_outputs])
        rows = [_clip_tokens(part.T, clip_ratio) if clip_ratio else part.T.float() for part in parts]
        energies.append(torch.stack([part.square().sum(0).view(architecture.kv_heads, -1).sum(1) for part in rows]))
    return torch.stack(energies).sum(0)


def _compute_fisher(batches: list[LayerGradients], clip_ratio: float, quantile: float) -> Tensor:
    """Return [hidden, hidden] with mean eigenvalue 1, for errors that are relative to each token's norm."""
    fisher = torch.zeros((), device=batches[0].input.device)
    for gradients in batches:
        clipped = _clip_tokens(gradients.attention_output * gradients.residual_rms, clip_ratio, quantile)
        fisher = fisher + compute_second_moment(clipped.to(gradients.input.dtype))
    return fisher / fisher.diagonal().mean().clamp(min=EPSILON)


def combine_gradients(
    architecture: Architecture, text: list[LayerGradients], retrieval: list[LayerGradients], config: FitConfig
) -> Sensitivity:
    clip_ratio = config.sensitivity.max_gradient_ratio
    fisher, head_energies = _compute_fisher(text, clip_ratio, 0.5), _sum_head_energies(architecture, text, clip_ratio)
    if retrieval:
        # A retrieval head has far more gradient energy per token on the answers than on text.
        on_answers, on_text = (
            _sum_head_energies(architecture, batches, None)
            / sum(gradients.residual_rms.numel() for gradients in batches)
            for batches in (retrieval, text)
        )
        head_energies *= 1 + config.retrieval.head_weight * on_answers / on_text.clamp(min=EPSILON)
        weight = config.retrieval.fisher_weight
        fisher = (fisher + weight * _compute_fisher(retrieval, 1.0, _ANSWER_CLIP_QUANTILE)) / (1 + weight)
    return Sensitivity(fisher, *map(torch.clone, head_energies))


def _take_tokens(batches: list[Batch], token_count: int) -> list[Batch]:
    """Return the first batches that hold up to `token_count` tokens."""
    totals = accumulate(batch.token_count for batch in batches)
    return [batch for batch, total in zip(batches, totals, strict=True) if total <= token_count]


def estimate_sensitivities(context: FitContext) -> Iterator[tuple[int, Sensitivity]]:
    """Yield each layer's index and sensitivity, from the last layer to the first."""
    loader, config, layer_indices = context.loader, context.config, range(context.loader.architecture.layer_count)
    text, multiplier = context.calibration.ordinary_text, context.calibration.batch_multiplier
    text = (
        _take_tokens(
            text, min(multiplier * config.sensitivity.token_count, sum(batch.token_count for batch in text) // 2)
        )
        or text[:1]
    )
    retrieval = [batch for batch in context.calibration.text if batch.target_mask is not None]
    batches = text + _take_tokens(retrieval, multiplier * config.retrieval.sensitivity_token_count)
    generator = create_generator(context.seed, "sensitivity", loader.device)
    with context.create_scratch_cache() as cache:
        indices = create_progress_bar("Sensitivity, forward", layer_indices, unit="layer")
        inputs = list(map(loader.embed_tokens, batches))
        outputs = run_forward(loader.load_teacher_layer, indices, batches, inputs, cache, require_finite=True)
        grad_outputs = [
            _compute_output_gradient(loader, batch, output, generator)
            for batch, output in zip(batches, outputs, strict=True)
        ]
        indices = create_progress_bar("Sensitivity, backward", layer_indices[::-1], unit="layer")
        for layer, gradients in run_backward(loader.load_teacher_layer, indices, batches, grad_outputs, cache):
            if not layer.is_converted:
                continue
            sensitivity = combine_gradients(loader.architecture, gradients[: len(text)], gradients[len(text) :], config)
            check_finite(list(sensitivity), layer.name)
            yield layer.index, sensitivity
