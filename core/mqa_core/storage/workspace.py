"""The hidden directory in which a run builds its output and keeps its resume state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from mqa_core.errors import InputError

INNER_WORKSPACE_NAME = ".mqa.partial"
TRAINING_STATE_NAME = "training"


def _is_mount_point(path: Path) -> bool:
    # Path.is_mount misses a bind mount within one file system.
    return path.is_mount() or any(Path(mount.mountpoint) == path for mount in psutil.disk_partitions(all=True))


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def from_output(cls, output_directory: Path) -> "Workspace":
        """The workspace is beside the output, or inside it if files cannot be renamed from there."""
        output_directory = output_directory.resolve()
        sibling = output_directory.parent / f".{output_directory.name}.partial"
        inner = output_directory / INNER_WORKSPACE_NAME
        if sibling.exists() or not output_directory.is_dir():
            return cls(sibling)
        is_isolated = _is_mount_point(output_directory) or not os.access(output_directory.parent, os.W_OK)
        return cls(inner if is_isolated or inner.exists() else sibling)

    @property
    def staging(self) -> Path:
        """The output while it is written."""
        return self.root / "staging"

    @property
    def committing(self) -> Path:
        """A finished output while its files are moved one by one."""
        return self.root / "committing"

    @property
    def fit_state(self) -> Path:
        return self.root / "fit"

    @property
    def training_state(self) -> Path:
        return self.root / "state"

    @property
    def has_training_state(self) -> bool:
        return (self.training_state / f"{TRAINING_STATE_NAME}.safetensors").exists()

    @contextmanager
    def lock(self, output_directory: Path) -> Iterator[None]:
        """Create and lock the workspace. On exit, remove it if it is empty."""
        lock_path = self.root / "lock"
        lock = FileLock(lock_path, blocking=False)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing {output_directory}.") from None
        except OSError as error:
            raise InputError(f"Cannot write the output {output_directory}: {error.strerror}.") from None
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()
                self.root.rmdir()
            lock.release()
