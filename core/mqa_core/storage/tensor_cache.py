"""A cache of tensors that uses device memory up to a budget and a temporary file beyond it."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor


class _FileEntry(NamedTuple):
    offset: int
    byte_count: int
    shape: torch.Size
    dtype: torch.dtype


def _view_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class TensorCache:
    """Tensors are returned on `device`. A tensor that was modified in place must be stored again."""

    def __init__(self, directory: Path | None, device: torch.device, memory_bytes: int) -> None:
        """With no `directory`, the file is in the system's temporary directory."""
        self._directory, self._device, self._available_bytes = directory, device, memory_bytes
        self._in_memory: dict[Hashable, Tensor] = {}
        self._on_disk: dict[Hashable, _FileEntry] = {}
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # By size in bytes.
        self._file_size = 0
        with self._explain_write_error():
            # It has no name, so even a killed process leaves nothing behind.
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._in_memory.clear()
        with suppress(OSError):  # Closing flushes again, and would hide the error of a failed write.
            self._file.close()

    @contextmanager
    def _explain_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "" if self._directory else " Set TMPDIR to a directory with more space."
            directory = self._directory or tempfile.gettempdir()
            raise OSError(f"Cannot write a temporary file in {directory}: {error.strerror}.{advice}") from error

    def reserve_memory(self, byte_count: int) -> bool:
        """Take `byte_count` from the budget for tensors held elsewhere, if at least as much then remains."""
        is_granted = 2 * byte_count <= self._available_bytes
        self._available_bytes -= byte_count if is_granted else 0
        return is_granted

    def __contains__(self, key: Hashable) -> bool:
        return key in self._in_memory or key in self._on_disk

    def __delitem__(self, key: Hashable) -> None:
        if key in self._in_memory:
            self._available_bytes += self._in_memory.pop(key).nbytes
        else:
            entry = self._on_disk.pop(key)
            self._free_offsets[entry.byte_count].append(entry.offset)

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        if key in self:
            del self[key]
        if tensor.nbytes <= self._available_bytes:
            self._in_memory[key] = tensor.detach().to(self._device)
            self._available_bytes -= tensor.nbytes
            return
        # Reusing a freed range also reuses its pages in the page cache.
        free_offsets = self._free_offsets[tensor.nbytes]
        offset = free_offsets.pop() if free_offsets else self._file_size
        self._file_size = max(self._file_size, offset + tensor.nbytes)
        with self._explain_write_error():
            self._file.seek(offset)
            self._file.write(_view_bytes(tensor.detach().cpu().contiguous()))
            self._file.flush()
        self._on_disk[key] = _FileEntry(offset, tensor.nbytes, tensor.shape, tensor.dtype)

    def __getitem__(self, key: Hashable) -> Tensor:
        if key in self._in_memory:
            return self._in_memory[key]
        entry = self._on_disk[key]
        tensor = torch.empty(entry.shape, dtype=entry.dtype)
        self._file.seek(entry.offset)
        self._file.readinto(_view_bytes(tensor))
        return tensor.to(self._device)
