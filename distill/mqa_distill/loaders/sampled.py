"""Windows that the teacher samples."""

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from mqa_core.data.generation import SAMPLED_TEXT_NAME, get_sample_batch_size, sample_text
from mqa_core.data.windows import (
    MAX_HELD_OUT_TOKENS,
)
from mqa_core.modeling.loading import Model
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.runtime.seeding import create_generator
from mqa_distill.distributed import reduce_minimum
from mqa_distill.loaders.base import DataLoader, DataLoaderState, TrainingBatch

_GPU_SHARD_TOKENS = 2**18
_MIN_POOL_STEPS = 16
_MAX_POOL_EPOCHS = 4


class SampledLoader(DataLoader):
    """Serves the teacher's samples one pool at a time. A pool is reused while that still lowers the validation KL."""

    name = SAMPLED_TEXT_NAME

    def __init__(
        self,
        accelerator: Accelerator,
        teacher: Model,
        tokenizer: Tokenizer,
        seq_len: int,
        batch_size: int,
        step_count: int,
        seed: int,
    ) -> None:
        self.state = DataLoaderState()
        self._accelerator, self._teacher, self._tokenizer = accelerator, teacher, tokenizer
        self._length, self._batch_size, self._seed = seq_len + 1, batch_size, seed
        self._step_count = step_count
        self._pool: Tensor | None = None
        self.validation_batch = TrainingBatch.from_windows(
            self._sample_windows(max(2, MAX_HELD_OUT_TOKENS // seq_len), "held-out")
        )

    def load_state(self, state: DataLoaderState) -> None:
        self.state, batch_size = state, self._batch_size
        if not state.consumed_window_count and self._teacher.device.type == "cuda":
            state.shard_tokens = _GPU_SHARD_TOKENS
        self._shard_size = max(1, state.shard_tokens // (self._length - 1))
        self._pool_size = batch_size * min(self._step_count, max(_MIN_POOL_STEPS, self._shard_size // batch_size))

    def _sample_windows(self, count: int, stream_name: str) -> Tensor:
        batch_size = reduce_minimum(get_sample_batch_size(self._teacher, self._length))
        samples = sample_text(
            self._teacher, self._tokenizer, count, self._length, self._seed, f"distil {stream_name}", batch_size
        )
        # Every sample starts with BOS, but half of the windows must start in the middle of a text.
        samples[1::2] = samples[1::2].roll(-self._length // 4)
        return samples

    def _sample_pool(self) -> Tensor:
        """Each shard has its own random stream, so that the text does not depend on the number of processes."""
        size = min(self._shard_size, self._pool_size)
        shards: list[Tensor] = []
        # All processes sample a full shard in each round, as a sharded teacher requires.
        while len(shards) * size < self._pool_size:
            index = len(shards) + self._accelerator.process_index
            shards += gather_object([self._sample_windows(size, f"pool {self.state.pool_index} shard {index}")])
        return torch.cat(shards)[: self._pool_size]

    @property
    def needs_validation(self) -> bool:
        return self.state.epoch_window_count == self._pool_size

    def record_validation(self, kl: float) -> None:
        state, kls = self.state, self.state.pool_validation_kls
        if self.needs_validation or not kls:
            kls.append(kl)
        if self.needs_validation:
            first_gain, last_gain = kls[0] - kls[1], kls[-2] - kls[-1]
            state.epoch_window_count, state.epoch = 0, state.epoch + 1
            if not last_gain > max(0, first_gain / 2) or state.epoch == _MAX_POOL_EPOCHS:
                state.pool_index, state.epoch, state.pool_validation_kls = state.pool_index + 1, 0, [kl]
                self._pool = None

    def is_ready(self, window_count: int) -> bool:
        return self._pool is not None and not self.needs_validation

    def prepare_batch(self, window_count: int) -> None:
        if self._pool is None:
            self._pool = self._sample_pool()

    def get_next_batch(self, window_count: int) -> TrainingBatch:
        state = self.state
        assert self._pool is not None
        generator = create_generator(self._seed, f"order {state.pool_index} {state.epoch}")
        indices = torch.randperm(self._pool_size, generator=generator)[state.epoch_window_count :][:window_count]
        state.advance(window_count)
        return TrainingBatch.from_windows(self._pool[indices])
