"""Windows of a corpus of text."""

import random
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import batched, islice

import torch
import xxhash

from mqa_core.data.corpus import Corpus
from mqa_core.data.tokenization import iterate_packed_tokens
from mqa_core.data.windows import (
    HELD_OUT_DIVISOR,
    MAX_HELD_OUT_TOKENS,
    count_held_out_tokens,
    prepend_bos,
    split_windows,
)
from mqa_core.errors import InputError
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.reporting import logger
from mqa_distill.loaders.base import DataLoader, DataLoaderState, TrainingBatch

SHUFFLE_BLOCK_TOKENS = 2**19


def _iterate_prefetched(tokens: Iterator[int], chunk_size: int) -> Iterator[int]:
    """Tokenize one chunk ahead in a thread. An error is raised only when its chunk is needed."""
    executor, context = ThreadPoolExecutor(1), copy_context()  # The context holds the verbosity.

    def read_chunk() -> list[int]:
        return context.run(lambda: list(islice(tokens, chunk_size)))

    pending = executor.submit(read_chunk)
    while chunk := pending.result():
        pending = executor.submit(read_chunk)
        yield from chunk


class TextLoader(DataLoader):
    """Packs documents into windows of `seq_len` + 1 tokens, without padding. The start of the text is held out."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, seq_len: int, seed: int) -> None:
        self.name, self._corpus, self._tokenizer = corpus.name, corpus, tokenizer
        self._length, self._seed = seq_len + 1, seed
        self._prefix = list(islice(self._read_tokens(), HELD_OUT_DIVISOR * max(MAX_HELD_OUT_TOKENS, self._length)))
        self._default_held_out_count = max(count_held_out_tokens(len(self._prefix)), self._length)
        if len(self._prefix) < (minimum := self._default_held_out_count + self._length):
            raise InputError(
                f"The data {corpus.name} is too short: {len(self._prefix):,} tokens, where --seq-len {seq_len} needs "
                f"{minimum:,}."
            )

    def _read_tokens(self) -> Iterator[int]:
        return iterate_packed_tokens(self._corpus, self._tokenizer)

    def _update_hash(self, tokens: Iterable[int]) -> None:
        for chunk in batched(tokens, 2**16):
            self._digest.update(array("q", chunk))

    def load_state(self, state: DataLoaderState) -> None:
        self.state, self._digest = state, xxhash.xxh3_128()
        state.held_out_token_count = state.held_out_token_count or self._default_held_out_count
        state.read_token_count = state.read_token_count or state.held_out_token_count
        self._update_hash(islice(self._read_tokens(), state.read_token_count))
        state.check_text_hash(self._digest.hexdigest(), f"{state.read_token_count:,} tokens of --data {self.name}")
        windows = split_windows(self._prefix[: state.held_out_token_count], self._length, self._length - 1)
        self.validation_batch = TrainingBatch.from_windows(
            torch.tensor([prepend_bos(self._tokenizer.bos_prefix, window) for window in windows])
        )
        self._windows = self._iterate_windows()

    def _iterate_blocks(self) -> Iterator[list[int]]:
        state, block_size = self.state, max(1, SHUFFLE_BLOCK_TOKENS // self._length) * self._length
        offset = state.held_out_token_count
        tokens = _iterate_prefetched(islice(self._read_tokens(), offset, None), block_size)
        while True:
            size = min([block_size, *(end - offset for end in state.text_end_offsets if end > offset)])
            if not (block := list(islice(tokens, size))):
                return
            self._update_hash(block[state.read_token_count - offset :])
            offset += len(block)
            state.read_token_count, state.text_hash = max(state.read_token_count, offset), self._digest.hexdigest()
            if len(block) < size:
                state.text_end_offsets.append(offset)
            yield block

    def _iterate_epoch(self, epoch: int) -> Iterator[list[int]]:
        rng, tokenizer = random.Random(f"{self._seed}:{epoch}"), self._tokenizer
        for block in self._iterate_blocks():
            rotation = rng.randrange(self._length) if epoch else 0  # Later epochs have other window boundaries.
            windows = split_windows(block[rotation:] + block[:rotation], self._length)
            rng.shuffle(windows)
            for window in windows:
                yield prepend_bos(tokenizer.document_start if rng.random() < tokenizer.bos_probability else [], window)

    def _iterate_windows(self) -> Iterator[list[int]]:
        state = self.state
        while True:
            for window in islice(self._iterate_epoch(state.epoch), state.epoch_window_count, None):
                state.advance(1)
                yield window
            if not state.epoch_window_count:
                raise InputError(f"The data {self.name} was truncated during the run.")
            state.epoch_window_count, state.epoch = 0, state.epoch + 1
            logger.info(f"Starting epoch {state.epoch + 1} of {self.name}.")

    def get_next_batch(self, window_count: int) -> TrainingBatch:
        return TrainingBatch.from_windows(torch.tensor(list(islice(self._windows, window_count))))
