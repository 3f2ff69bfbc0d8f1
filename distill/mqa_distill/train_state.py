"""The saved state of a distillation. docs/distillation.md describes the files."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from mqa_core.config.options import format_flag
from mqa_core.errors import InputError
from mqa_core.scores import RetrievalScore
from mqa_core.storage.run_state import StateDirectory
from mqa_core.storage.workspace import TRAINING_STATE_NAME
from mqa_distill.distributed import gather_tensors, shard_like
from mqa_distill.loaders.base import DataLoaderState
from mqa_distill.migrations import migrate_metadata_v1, migrate_tensor_name_v1

FORMAT_VERSION = 3  # Version 2 lacks fields that have defaults, and packs conversations as text.


@dataclass
class TrainState:
    """Everything about a run that is not a tensor."""

    step: int = 0
    skipped_steps: int = 0
    training_seconds: float = 0.0
    peak_learning_rate: float = 0.0
    retrieval_fraction: float = 0.0
    on_policy_fraction: float = 0.0
    first_drift: float = 0.0
    first_kl: float = 0.0
    best_drift: float = 0.0
    best_kl: float = 0.0
    best_step: int = 0
    first_retrieval: RetrievalScore | None = None
    best_retrieval: RetrievalScore | None = None
    metrics_bytes: int = 0
    # The metrics of `step`, until it has been validated and logged.
    pending_metrics: dict[str, float] | None = None
    loader: DataLoaderState = field(default_factory=DataLoaderState)


def _is_copied_to_host(tensors: dict[str, Tensor]) -> bool:
    return not any(tensor.is_cpu for tensor in tensors.values())


def read_saved_settings(directory: Path) -> dict[str, Any]:
    saved = StateDirectory(directory).load_metadata(TRAINING_STATE_NAME)
    if (version := saved.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{StateDirectory(directory).get_path(TRAINING_STATE_NAME)} has format version {version}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade mqa-tools."
        )
    return (migrate_metadata_v1(saved, directory) if version == 1 else saved)["settings"]


class CheckpointManager:
    """From a GPU, tensors are copied to the host and written while training continues."""

    def __init__(self, directory: Path, accelerator: Accelerator, settings: dict[str, Any]) -> None:
        """`settings` must be the same in a resumed run."""
        self._directory, self._accelerator, self.settings = StateDirectory(directory), accelerator, settings
        self._saved_best_step = 0
        self._writer = ThreadPoolExecutor(1)
        self._pending_writes: list[Future[None]] = []

    def wait_for_writes(self) -> None:
        while self._pending_writes:
            self._pending_writes.pop().result()

    def clear(self) -> None:
        if self._accelerator.is_main_process:
            self._directory.clear()

    def get_best_path(self, step: int) -> Path:
        return self._directory.get_path(f"best-{step}")

    def _save_tensors(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, Any], best_step: int) -> None:
        self.wait_for_writes()
        gathered = gather_tensors(tensors, self._accelerator)

        def write_tensors() -> None:
            self._directory.save(name, gathered, metadata, durable=True)
            gathered.clear()
            if name == TRAINING_STATE_NAME:
                self._saved_best_step = best_step
            self._delete_stale_best(best_step)

        if self._accelerator.is_main_process and _is_copied_to_host(tensors):
            self._pending_writes.append(self._writer.submit(write_tensors))
        elif self._accelerator.is_main_process:
            write_tensors()

    def _delete_stale_best(self, best_step: int) -> None:
        """The saved state needs its own best weights until it is replaced."""
        required = {self.get_best_path(best_step), self.get_best_path(self._saved_best_step)}
        for path in set(self._directory.path.glob("best-*")) - required:
            path.unlink()

    def save_best(self, step: int, weights: dict[str, Tensor]) -> None:
        self._save_tensors(f"best-{step}", weights, {}, step)

    def save(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        metadata = {"format_version": FORMAT_VERSION, "settings": self.settings, "record": asdict(state)}
        self._save_tensors(TRAINING_STATE_NAME, tensors, metadata, state.best_step)

    def load_state(self, get_v1_inputs: Callable[[], dict[str, Any]]) -> TrainState:
        """Refuse a state with other settings. `get_v1_inputs` identifies the inputs as version 1 did."""
        saved, settings = self._directory.load_metadata(TRAINING_STATE_NAME), self.settings
        if saved["format_version"] == 1:
            saved, settings = migrate_metadata_v1(saved, self._directory.path), settings | get_v1_inputs()
        differences = [
            f"{format_flag(name)} was {value}, not {settings.get(name)}"
            for name, value in saved["settings"].items()
            if value != json.loads(json.dumps(settings.get(name)))
        ]
        if differences:
            raise InputError(f"Cannot resume with other settings: {'; '.join(differences)}.")
        record = saved["record"]
        self._saved_best_step = record["best_step"]
        scores = {
            name: RetrievalScore(**record[name]) for name in ("first_retrieval", "best_retrieval") if record.get(name)
        }
        return TrainState(**record | scores | {"loader": DataLoaderState.from_dict(record["loader"])})

    @torch.no_grad()
    def load_tensors(self, destinations: dict[str, Tensor]) -> None:
        saved = self._directory.load_tensors(TRAINING_STATE_NAME)
        saved = {migrate_tensor_name_v1(name): tensor for name, tensor in saved.items()}
        for name, destination in destinations.items():
            destination.copy_(shard_like(destination, saved.pop(name).to(destination.device)))
