"""Short windows that cover where a sink forms: on the first token, after BOS, and on a later BOS or delimiter."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.config import FitConfig
from mqa_core.data.windows import prepend_bos
from mqa_core.modeling.tokenizer import Tokenizer

_DELIMITER = re.compile(r"[^\w\ufffd]+")
_TOKENS_PER_REPETITION = 2**16


class SinkProbes(NamedTuple):
    training: list[Batch]
    validation: list[Batch]
    monitors: list[Batch]


def count_probe_tokens(config: FitConfig) -> int:
    return (len(config.sinks.short_window_lengths) + 3) * config.calibration.batch_tokens


def _sort_by_frequency(tokens: Tensor) -> Tensor:
    unique_ids, counts = tokens.unique(return_counts=True)
    return unique_ids[counts.argsort(descending=True, stable=True)]


@dataclass(frozen=True)
class _ProbeBuilder:
    """Every `tokens` is a stream, [tokens], and every `windows` is [windows, length]."""

    tokenizer: Tokenizer
    batch_tokens: int
    generator: torch.Generator

    def prepend_bos(self, windows: Tensor) -> Tensor:
        rows = [prepend_bos(self.tokenizer.document_start, window) for window in windows.tolist()]
        return windows.new_tensor(rows).view_as(windows)

    def draw_windows(self, tokens: Tensor, length: int) -> Tensor:
        """Any token may come first, so half of the first tokens are uniform over the vocabulary."""
        unique_ids, counts = tokens.unique(return_counts=True)
        starts = torch.randint(len(tokens) - length, (self.batch_tokens // length, 1), generator=self.generator)
        windows = tokens[starts + torch.arange(length)]
        with_replacement = len(windows) > len(unique_ids)
        indices = torch.multinomial(counts.float(), len(windows), with_replacement, generator=self.generator)
        windows[:, 0] = unique_ids[indices]
        windows[::2, 0] = torch.randint(self.tokenizer.vocab_size, (len(windows[::2]),), generator=self.generator)
        return windows

    def build_random_batch(self, tokens: Tensor, length: int) -> Batch:
        windows = self.draw_windows(tokens, length)
        if length > 1 and self.tokenizer.document_start:
            half = len(windows) // 2
            if length > 2:
                # The teacher may build no sink on a frequent word after BOS. The next token must then not get one.
                frequent_ids = _sort_by_frequency(tokens)[:half]
                windows[: len(frequent_ids), 0] = frequent_ids
            windows[:half] = self.prepend_bos(windows[:half])
            rows = torch.arange(half, len(windows), 4)
            columns = torch.randint(1, length, rows.shape, generator=self.generator)
            windows[rows, columns] = self.tokenizer.document_start[0]
        return Batch(windows)

    def build_first_token_batches(self, ids: Tensor, count: int) -> list[Batch]:
        """Return the first `count` of `ids` [tokens, 1] alone, and half as many after BOS."""
        return [Batch(ids[:count]), Batch(self.prepend_bos(ids[: count // 2].repeat(1, 2)))]

    def build_delimiter_batches(self) -> list[Batch]:
        """A model builds its sink differently on punctuation and whitespace than on words."""
        tokenizer = self.tokenizer
        delimiters = (token for token in range(tokenizer.vocab_size) if _DELIMITER.fullmatch(tokenizer.decode([token])))
        ids = list(islice(delimiters, self.batch_tokens))
        return [Batch(torch.tensor(ids)[:, None])] if ids else []


def build_sink_probes(
    train_tokens: Tensor,
    validation_tokens: Tensor,
    calibration_token_count: int,
    tokenizer: Tokenizer,
    config: FitConfig,
    generator: torch.Generator,
) -> SinkProbes:
    """`train_tokens` and `validation_tokens` are [tokens]."""
    batch_tokens = config.calibration.batch_tokens
    builder = _ProbeBuilder(tokenizer, batch_tokens, generator)
    lengths = config.sinks.short_window_lengths * (1 + calibration_token_count // _TOKENS_PER_REPETITION)
    random_batches = [builder.build_random_batch(train_tokens, length) for length in lengths]
    # The most frequent tokens get the largest gradients from ordinary text, so they lose the sink first.
    frequent_batches = builder.build_first_token_batches(_sort_by_frequency(train_tokens)[:, None], batch_tokens)
    frequent_batches += builder.build_delimiter_batches()
    validation = builder.build_first_token_batches(builder.draw_windows(validation_tokens, 1), batch_tokens // 2)
    monitors = [batch[: batch_tokens // 2 // batch.ids.shape[1]] for batch in validation + frequent_batches]
    return SinkProbes(random_batches + frequent_batches, validation, monitors)
