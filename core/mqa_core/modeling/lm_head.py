"""The LM head, applied in chunks of tokens so that the full [tokens, vocabulary] logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CPU_CHUNK_VALUES, _ACCELERATOR_CHUNK_VALUES = 2**23, 2**27


@dataclass(frozen=True)
class LMHead:
    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None  # [vocabulary]
    scale: float = 1.0
    soft_cap: float | None = None
    chunk_tokens: int | None = None  # By default, chosen from the vocabulary and the device.

    @classmethod
    def from_model(cls, model: Any, vocab_size: int | None = None) -> "LMHead":
        return cls.from_linear(model.get_output_embeddings(), model.config, vocab_size)

    @classmethod
    def from_linear(cls, linear: Any, config: Any, vocab_size: int | None = None) -> "LMHead":
        """Rows beyond `vocab_size` only pad the matrix, and are dropped."""
        config, rows = config.get_text_config(), slice(vocab_size)
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        if getattr(config, "scale_decoder_outputs", False):  # T5
            scale *= config.d_model**-0.5
        weight = linear.weight if vocab_size in (None, len(linear.weight)) else linear.weight[rows]
        bias = None if linear.bias is None else linear.bias[rows]
        return cls(weight, bias, scale, getattr(config, "final_logit_softcapping", None))

    def iterate_chunks(self, token_count: int) -> Iterator[slice]:
        value_count = _CPU_CHUNK_VALUES if self.weight.device.type == "cpu" else _ACCELERATOR_CHUNK_VALUES
        size = self.chunk_tokens or 1 << max(6, (value_count // len(self.weight)).bit_length() - 1)
        return (slice(start, start + size) for start in range(0, token_count, size))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 [..., vocabulary] for `hidden` [..., hidden]."""
        logits = functional.linear(hidden.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits

    def compute_log_probabilities(self, hidden: Tensor) -> Tensor:
        """Return float32 [..., vocabulary] for `hidden` [..., hidden]."""
        return self.compute_logits(hidden).log_softmax(-1)

    def sample_tokens(self, hidden: Tensor, generator: torch.Generator, suppressed_ids: Tensor | None = None) -> Tensor:
        """Return [rows] ids for `hidden` [rows, hidden]. `suppressed_ids` [rows] has one id to exclude, or -1.

        Inverting the cumulative distribution is many times faster than `multinomial`.
        """
        tokens = []
        for chunk in self.iterate_chunks(len(hidden)):
            logits = self.compute_logits(hidden[chunk])
            if suppressed_ids is not None:
                ids = suppressed_ids[chunk, None]
                logits.scatter_add_(1, ids.clamp(min=0), torch.where(ids < 0, 0, -torch.inf))
            cumulative = logits.softmax(-1).cumsum_(-1)
            uniform = torch.rand(len(cumulative), 1, generator=generator, device=hidden.device) * cumulative[:, -1:]
            tokens.append(torch.searchsorted(cumulative, uniform, right=True)[:, 0].clamp(max=len(self.weight) - 1))
        return torch.cat(tokens)
