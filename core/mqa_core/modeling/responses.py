"""Generate responses to prompts of different lengths, in batches that shrink as responses end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mqa_core.data.generation import get_sample_batch_size
from mqa_core.modeling.forward import compute_hidden_states, create_preallocated_cache, use_decoding_kernels
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import Model
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.reporting import create_progress_bar

_PREFILL_TOKENS = 4096  # In one forward pass, which bounds the activations.
_MAX_PADDING_RATIO, _FREE_PADDING_TOKENS = 1.5, 32
_MIN_ACTIVE_FRACTION = 0.85  # Removing finished rows copies the cache, so it waits for several.


class Response(NamedTuple):
    ids: list[int]  # With the stop token, if there is one.
    has_stopped: bool


class Sampling(NamedTuple):
    generator: torch.Generator
    temperature: float


def get_stop_ids(model: Model, tokenizer: Tokenizer) -> list[int]:
    configured = model.generation_config.eos_token_id
    configured = configured if isinstance(configured, list) else [] if configured is None else [configured]
    return sorted({*configured, *tokenizer.eos_suffix})


@contextmanager
def _use_evaluation_mode(model: Model) -> Iterator[None]:
    """A layer that recomputes its activations is in training mode, where it would ignore the cache."""
    training_modules = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def _generate_batch(
    model: Model, head: LMHead, prompts: list[list[int]], limits: list[int], stop_ids: list[int], generator: Any
) -> list[Response]:
    width, device = max(map(len, prompts)), model.device
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    padding = torch.tensor([width - len(prompt) for prompt in prompts], device=device)[:, None]
    cache, length = create_preallocated_cache(model, width + max(limits)), 0
    outputs: list[list[int]] = [[] for _ in prompts]
    rows, finished = list(range(len(prompts))), set[int]()

    def run_model(new_ids: Tensor) -> Tensor:
        nonlocal length
        length += new_ids.shape[1]
        positions = torch.arange(length, device=device) - padding
        return compute_hidden_states(
            model, new_ids, cache, positions[:, -new_ids.shape[1] :].clamp(min=0), positions >= 0
        )[:, -1]

    while len(finished) < len(prompts):
        for chunk in ids.split(width if model.config.is_encoder_decoder else max(1, _PREFILL_TOKENS // len(ids)), 1):
            hidden = run_model(chunk)
        ids = (head.sample_tokens(hidden, generator) if generator else head.compute_logits(hidden).argmax(-1))[:, None]
        for row, token in zip(rows, ids[:, 0].tolist(), strict=True):
            if row not in finished:
                outputs[row].append(token)
                if token in stop_ids or len(outputs[row]) >= limits[row]:
                    finished.add(row)
        active = [index for index, row in enumerate(rows) if row not in finished]
        if 0 < len(active) < _MIN_ACTIVE_FRACTION * len(rows):
            indices = torch.tensor(active, device=device)
            cache.reorder_cache(indices)
            ids, padding, rows = ids[indices], padding[indices], [rows[index] for index in active]
    return [Response(output, output[-1] in stop_ids) for output in outputs]


def _group_by_length(prompts: list[list[int]]) -> list[list[int]]:
    """Return groups of indices, within which padding wastes little."""
    groups: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if not groups or len(prompts[index]) > _MAX_PADDING_RATIO * len(prompts[groups[-1][0]]) + _FREE_PADDING_TOKENS:
            groups.append([])
        groups[-1].append(index)
    return groups


@torch.no_grad()
def generate_responses(
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    limits: list[int],
    sampling: Sampling | None = None,
    title: str = "Generating",
) -> list[Response]:
    """Each response has at most its entry of `limits` tokens. Without `sampling`, decoding is greedy."""
    head, stop_ids = LMHead.from_model(model, tokenizer.vocab_size), get_stop_ids(model, tokenizer)
    generator, head = (
        (sampling.generator, replace(head, scale=head.scale / sampling.temperature)) if sampling else (None, head)
    )
    responses: dict[int, Response] = {}
    with (
        create_progress_bar(title, total=len(prompts), unit="prompt") as bar,
        use_decoding_kernels(),
        _use_evaluation_mode(model),
    ):
        for group in _group_by_length(prompts):
            length = len(prompts[group[-1]]) + max(limits[index] for index in group)
            for indices in batched(group, get_sample_batch_size(model, length)):
                batch = [prompts[index] for index in indices], [limits[index] for index in indices]
                responses.update(zip(indices, _generate_batch(model, head, *batch, stop_ids, generator), strict=True))
                bar.update(len(indices))
    return [responses[index] for index in range(len(prompts))]
