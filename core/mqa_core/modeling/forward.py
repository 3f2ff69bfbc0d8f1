"""Forward passes without logits, and the caches and activation checkpointing that they use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import DynamicCache, DynamicLayer

from mqa_core.architectures.kv_cache import CacheLayout
from mqa_core.modeling.encoder_decoder import PairCache, compute_pair_states, get_decoder_start_id
from mqa_core.modeling.loading import Model


def compute_hidden_states(
    model: Model,
    ids: Tensor,
    cache: Any = None,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    is_packed: bool = False,
) -> Tensor:
    """Return the input of the LM head, [batch, tokens, hidden]. `ids` and `position_ids` are [batch, tokens].

    `attention_mask` also covers the cached tokens. If `is_packed`, a jump in the positions starts another sequence.
    An encoder-decoder takes the layout of `encoder_decoder.py`.
    """
    if model.config.is_encoder_decoder:
        is_start = torch.arange(ids.shape[1], device=ids.device).expand_as(ids) == 0
        if attention_mask is not None:
            is_start = attention_mask & (attention_mask.cumsum(1) == 1)
        elif is_packed and position_ids is not None:
            is_start = is_start | (position_ids == 0)
        return compute_pair_states(model, ids, cache, is_start)
    arguments: dict[str, Any] = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
    if position_ids is not None:
        if attention_mask is None and not is_packed:  # transformers looks for packed sequences only without a mask.
            attention_mask = torch.ones_like(ids)
        arguments |= {"position_ids": position_ids, "attention_mask": attention_mask}
    base_model = model.model if model.base_model is model else model.base_model  # Llama 4 names another prefix.
    return base_model(input_ids=ids, **arguments).last_hidden_state


def create_cache(model: Model, create_self_cache: Callable[..., Any], create_cross_cache: Any = DynamicCache) -> Any:
    """Each function gets the keyword argument `config`. Only an encoder-decoder has the second cache."""
    if not model.config.is_encoder_decoder:
        return create_self_cache(config=model.config)
    return PairCache(create_self_cache(config=model.decoder.config), create_cross_cache(config=model.decoder.config))


def draw_random_prompts(model: Model, shape: tuple[int, int], vocab_size: int, generator: torch.Generator) -> Tensor:
    """For an encoder-decoder they have no start token, so all but the last token of any prefix is the source."""
    ids = torch.randint(vocab_size, shape, generator=generator)
    return ids + (ids == get_decoder_start_id(model.config)) if model.config.is_encoder_decoder else ids


@torch.no_grad()
def supports_packing(model: Model) -> bool:
    """Whether a packed sequence is independent of the one before it. Some classes ignore the positions' jumps."""
    ids, position_ids = torch.tensor([[[2, 3, 4], [5, 6, 4]], [[0, 1, 0]] * 2], device=model.device)
    first, second = compute_hidden_states(model, ids, position_ids=position_ids, is_packed=True)[:, -1].float()
    return bool((first - second).norm() <= 1e-3 * first.norm())


@torch.no_grad()
def measure_cache_layout(model: Model) -> CacheLayout:
    """Read the layout from a real cache after one token, which works for any architecture."""
    cache = create_cache(model, DynamicCache)
    compute_hidden_states(model, torch.zeros(1, 1, dtype=torch.long, device=model.device), cache)
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if isinstance(cache, PairCache) else [cache]
    layers = [layer for part in parts for layer in part.layers if isinstance(layer, DynamicLayer)]
    return CacheLayout(
        [layer.keys.numel() + layer.values.numel() for layer in layers],
        [layer.sliding_window if layer.is_sliding else None for layer in layers],
    )


class _PreallocatedLayer(DynamicLayer):
    """DynamicLayer copies the whole cache at every step, and StaticLayer attends over its unfilled part too."""

    def __init__(self, max_length: int) -> None:
        super().__init__()
        self._max_length, self._length = max_length, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """`keys` and `values` are [batch, KV heads, new tokens, head_dim]."""
        if not self._length:
            self.lazy_initialization(keys, values)
            self._buffers = [new.new_empty(*new.shape[:2], self._max_length, new.shape[3]) for new in (keys, values)]
        start, self._length = self._length, self._length + keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start : self._length] = new
        self.truncate(self._length)
        return self.keys, self.values

    def reorder_cache(self, indices: Tensor) -> None:
        self._buffers = [buffer[indices] for buffer in self._buffers]
        self.truncate(self._length)

    def truncate(self, length: int) -> None:
        self._length = length
        self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def create_preallocated_cache(model: Model, max_length: int) -> Any:
    def create_self_cache(config: Any) -> Any:
        cache = DynamicCache(config=config)
        cache.layers = [_PreallocatedLayer(max_length) if type(item) is DynamicLayer else item for item in cache.layers]
        return cache

    return create_cache(model, create_self_cache)


def rewind_cache(cache: Any, length: int) -> None:
    """Keep the first `length` tokens of a cache for which `can_rewind_cache` holds."""
    for layer in cache.layers:
        layer.truncate(length)


def can_rewind_cache(cache: Any) -> bool:
    return not isinstance(cache, PairCache) and all(isinstance(layer, _PreallocatedLayer) for layer in cache.layers)


def use_decoding_kernels() -> AbstractContextManager[object]:
    """Exclude cuDNN's attention, which builds a new plan for each cache length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def list_decoder_layers(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def enable_activation_checkpointing(model: Model) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Layers recompute only in training mode. Their submodules stay in evaluation mode, which keeps dropout off.
    for module in model.modules():
        module.training = getattr(module, "gradient_checkpointing", False)
