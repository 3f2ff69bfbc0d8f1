"""Tensors as byte ranges of safetensors files, so that they stream from one file to another without torch.

The safetensors library writes only tensors that are all in memory.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from mqa_core.errors import InputError

FLOAT_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_COPY_CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    byte_count: int

    def load_array(self) -> np.ndarray:
        """Return the values, memory-mapped copy-on-write."""
        return np.asarray(np.memmap(self.path, FLOAT_DTYPES[self.dtype], "c", self.offset, self.shape))

    def iterate_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.byte_count, _COPY_CHUNK_BYTES):
            size = min(_COPY_CHUNK_BYTES, self.byte_count - start)
            yield np.memmap(self.path, np.uint8, "r", self.offset + start, size)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is computed on each load. `path` is the file that it derives from."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(FLOAT_DTYPES[self.dtype]).itemsize

    def load_array(self) -> np.ndarray:
        return np.ascontiguousarray(self.compute(), FLOAT_DTYPES[self.dtype]).reshape(self.shape)


TensorReference = StoredTensor | LazyTensor


def create_lazy_tensor(
    origin: TensorReference, shape: tuple[int, ...], compute: Callable[[], np.ndarray]
) -> LazyTensor:
    """The result has the dtype of `origin`."""
    return LazyTensor(origin.path, origin.dtype, shape, compute)


def read_safetensors_header(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a file, in their order on disk."""
    from huggingface_hub import parse_local_safetensors_file_metadata

    try:
        safe_open(path, "numpy")  # Checks that the tensors cover the data section exactly.
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from None
    entries = parse_local_safetensors_file_metadata(path).tensors
    data_start = path.stat().st_size - max((entry.data_offsets[1] for entry in entries.values()), default=0)
    tensors = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, stop = entry.data_offsets
        tensors[name] = StoredTensor(path, entry.dtype, tuple(entry.shape), data_start + start, stop - start)
    return tensors


def write_shard(path: Path, tensors: Mapping[str, TensorReference], report_bytes: Callable[[int], object]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        data_offsets = [offset, offset + tensor.byte_count]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": data_offsets}
        offset += tensor.byte_count
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    # The next two lazy tensors (a layer's K and V) are computed while the others are copied.
    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(tensor.load_array) for tensor in tensors.values() if isinstance(tensor, LazyTensor))
        prefetched = [next(futures, None), next(futures, None)]
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors.values():
            if isinstance(tensor, StoredTensor):
                file.writelines(chunk.data for chunk in tensor.iterate_chunks())
            elif future := prefetched.pop(0):
                prefetched.append(next(futures, None))
                file.write(future.result().reshape(-1).view(np.uint8).data)
            report_bytes(tensor.byte_count)
