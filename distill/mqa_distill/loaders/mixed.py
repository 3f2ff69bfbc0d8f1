"""Windows of several corpora. Each has its own epochs, so a small one repeats to keep its weight."""

from collections import Counter

from mqa_distill.loaders.base import DataLoader, DataLoaderState, TrainingBatch


class MixedLoader(DataLoader):
    def __init__(self, name: str, loaders: list[DataLoader], fractions: list[float]) -> None:
        self.name, self._loaders, self._fractions = name, loaders, fractions

    def load_state(self, state: DataLoaderState) -> None:
        self.state, state.sources = state, state.sources or [DataLoaderState() for _ in self._loaders]
        batches = []
        for loader, source_state, fraction in zip(self._loaders, state.sources, self._fractions, strict=True):
            loader.load_state(source_state)
            count = max(1, round(fraction * len(loader.validation_batch.windows)))
            batches.append(TrainingBatch(*(tensor[:count] for tensor in loader.validation_batch)))
        self.validation_batch = TrainingBatch.concatenate(batches)

    def _plan_windows(self, window_count: int) -> list[DataLoader]:
        """Each window comes from the corpus that is furthest behind its fraction."""
        counts, plan = [source.consumed_window_count for source in self.state.sources], []
        for _ in range(window_count):
            index = min(range(len(counts)), key=lambda index: (counts[index] + 0.5) / self._fractions[index])
            counts[index] += 1
            plan.append(self._loaders[index])
        return plan

    def is_ready(self, window_count: int) -> bool:
        return all(loader.is_ready(count) for loader, count in Counter(self._plan_windows(window_count)).items())

    def prepare_batch(self, window_count: int) -> None:
        for loader, count in Counter(self._plan_windows(window_count)).items():
            loader.prepare_batch(count)

    def get_next_batch(self, window_count: int) -> TrainingBatch:
        batch = TrainingBatch.concatenate([loader.get_next_batch(1) for loader in self._plan_windows(window_count)])
        self.state.consumed_window_count += window_count
        self.state.unique_window_count = sum(source.unique_window_count for source in self.state.sources)
        return batch
