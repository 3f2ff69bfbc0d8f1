"""The finished parts of a fit, on disk. Memory does not grow with depth, and a killed run resumes by layer."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mqa_convert.fit.solvers.attention_weights import Sensitivity
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.safetensors_io import TensorReference, read_safetensors_header
from mqa_core.checkpoint.writer import Replacements
from mqa_core.errors import InputError
from mqa_core.storage.hashing import hash_bytes
from mqa_core.storage.run_state import StateDirectory

# Increment it when the files or the algorithm change. A change to FitConfig is detected without it.
FORMAT_VERSION = 11


class LayerwiseState(NamedTuple):
    """What the fitted layers imply for the next one."""

    is_exact: bool = True  # Every merge so far was lossless.
    layers_without_improvement: int = 0  # Consecutive, from tuning all projections.
    sink_layer_count: int = 0  # The layers up to the last that builds a sink.


def _load_saved_metadata(directory: Path) -> list[dict[str, Any]]:
    try:
        return [StateDirectory(directory).load_metadata(path.stem) for path in directory.glob("*.safetensors")]
    except InputError:
        return []


def find_saved_token_count(directory: Path, minutes: float) -> int | None:
    """Return the --tokens that an interrupted run chose for the same --minutes."""
    return next((saved["tokens"] for saved in _load_saved_metadata(directory) if saved.get("minutes") == minutes), None)


class FitState:
    def __init__(self, directory: Path, identity: dict[str, Any], minutes: float | None = None) -> None:
        """State that is damaged or was saved under another `identity` is discarded."""
        self._directory = StateDirectory(directory)
        digest = hash_bytes(json.dumps([FORMAT_VERSION, identity], sort_keys=True).encode())
        self._metadata = {"identity": digest, "tokens": identity.get("tokens"), "minutes": minutes}
        if {saved.get("identity") for saved in _load_saved_metadata(directory)} != {digest}:
            self.clear()

    def clear(self) -> None:
        self._directory.clear()

    def _save(self, name: str, tensors: dict[str, Tensor], **metadata: Any) -> None:
        self._directory.save(name, tensors, self._metadata | metadata)

    def load_or_sample_tokens(self, sample_tokens: Callable[[], Tensor]) -> Tensor:
        if "sampled" not in self._directory:
            self._save("sampled", {"ids": sample_tokens()})
        return self._directory.load_tensors("sampled")["ids"]

    def has_sensitivity(self, layer_index: int) -> bool:
        return f"sensitivity-{layer_index}" in self._directory

    def save_sensitivity(self, layer_index: int, sensitivity: Sensitivity) -> None:
        self._save(f"sensitivity-{layer_index}", sensitivity._asdict())

    def load_sensitivity(self, layer_index: int, device: torch.device) -> Sensitivity:
        return Sensitivity(**self._directory.load_tensors(f"sensitivity-{layer_index}", device))

    def has_layer(self, layer_index: int) -> bool:
        return f"layer-{layer_index}" in self._directory

    def save_layer(self, layer_index: int, tensors: dict[str, Tensor], layerwise_state: LayerwiseState) -> None:
        self._save(f"layer-{layer_index}", tensors, layerwise_state=layerwise_state)

    def load_layer(self, layer_index: int, device: torch.device) -> dict[str, Tensor]:
        return self._directory.load_tensors(f"layer-{layer_index}", device)

    def load_layerwise_state(self, layer_index: int) -> LayerwiseState:
        return LayerwiseState(*self._directory.load_metadata(f"layer-{layer_index}")["layerwise_state"])

    def save_final_tensors(
        self, checkpoint: Checkpoint, get_tensors: Callable[[int], dict[str, Tensor]]
    ) -> Replacements:
        """Save each layer's attention tensors, and return references to them for the checkpoint writer."""
        replacements: dict[str, TensorReference | None] = {}
        for index in checkpoint.architecture.converted_layer_indices:
            self._save(f"final-{index}", get_tensors(index))
            prefix = checkpoint.architecture.family.get_attention_name(index)
            saved = read_safetensors_header(self._directory.get_path(f"final-{index}"))
            replacements |= {f"{prefix}.{name}": saved.get(name) for name in checkpoint.get_attention_tensors(index)}
        return replacements
