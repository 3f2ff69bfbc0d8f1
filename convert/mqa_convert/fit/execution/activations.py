"""Hidden states of the calibration batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_core.storage.tensor_cache import TensorCache


@dataclass(frozen=True)
class HiddenStates:
    """One model's inputs to one layer. Each is [windows, length, hidden]."""

    cache: TensorCache
    model_name: str
    layer_index: int

    def __contains__(self, batch: Batch) -> bool:
        return (self.model_name, self.layer_index, batch) in self.cache

    def __getitem__(self, batch: Batch) -> Tensor:
        return self.cache[self.model_name, self.layer_index, batch]

    def __setitem__(self, batch: Batch, hidden: Tensor) -> None:
        self.cache[self.model_name, self.layer_index, batch] = hidden

    def discard(self, batches: Iterable[Batch]) -> None:
        for batch in filter(self.__contains__, batches):
            del self.cache[self.model_name, self.layer_index, batch]


StatesByBatch = HiddenStates | Mapping[Batch, Tensor]
