"""Build the next batch while the device works on the current one."""

import copy

from mqa_distill.loaders.base import DataLoader, DataLoaderState, TrainingBatch
from mqa_distill.retrieval_mixing import RetrievalMixer


class BatchPrefetcher:
    """The loader runs one batch ahead, so each batch comes with the state from which a resumed run continues."""

    def __init__(self, loader: DataLoader, mixer: RetrievalMixer, batch_size: int) -> None:
        self._loader, self._mixer, self._batch_size = loader, mixer, batch_size
        self._next: tuple[TrainingBatch, DataLoaderState] | Exception | None = None

    def _load_batch(self) -> tuple[TrainingBatch, DataLoaderState]:
        first_index = self._loader.state.consumed_window_count
        return self._mixer.mix_windows(self._loader.get_next_batch(self._batch_size), first_index), copy.deepcopy(
            self._loader.state
        )

    def prefetch_batch(self) -> None:
        if self._loader.is_ready(self._batch_size):
            try:
                self._next = self._load_batch()
            except Exception as error:  # It belongs to the next step, and must not interrupt this one.
                self._next = error

    def prepare_batch(self) -> None:
        if self._next is None:
            self._loader.prepare_batch(self._batch_size)

    def take_batch(self) -> tuple[TrainingBatch, DataLoaderState]:
        prefetched, self._next = self._next or self._load_batch(), None
        if isinstance(prefetched, Exception):
            raise prefetched
        return prefetched

    @property
    def needs_validation(self) -> bool:
        return self._next is None and self._loader.needs_validation

    def record_validation(self, kl: float) -> DataLoaderState | None:
        """Return the loader's new state. With a batch prefetched, the loader's order does not depend on `kl`."""
        if self._next is not None:
            return None
        self._loader.record_validation(kl)
        return copy.deepcopy(self._loader.state)
