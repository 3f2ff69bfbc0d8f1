"""Resume state: safetensors files with JSON metadata, so that loading runs no code."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mqa_core.errors import InputError
from mqa_core.storage.atomic import sync_directory, write_atomically


@dataclass(frozen=True)
class StateDirectory:
    path: Path

    def get_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def __contains__(self, name: str) -> bool:
        return self.get_path(name).exists()

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()

    def save(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, Any], durable: bool = False) -> None:
        """Write atomically. `durable` first flushes the whole directory, so that it survives a power failure."""
        encoded = {key: json.dumps(value) for key, value in metadata.items()}
        with write_atomically(self.get_path(name)) as temporary_path:
            try:
                save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, temporary_path, encoded)
            except SafetensorError as error:
                raise OSError(f"Cannot write {self.get_path(name)}: {error}") from error
            if durable:
                sync_directory(self.path)

    def load_metadata(self, name: str) -> dict[str, Any]:
        try:
            with safe_open(self.get_path(name), "pt") as file:
                return {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
        except (SafetensorError, ValueError) as error:
            raise InputError(f"The saved state {self.get_path(name)} is damaged: {error}") from None

    def load_tensors(self, name: str, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        return {key: tensor.to(device) for key, tensor in load_file(self.get_path(name)).items()}
