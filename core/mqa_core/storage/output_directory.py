"""Check an output directory, and stage a checkpoint for it."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mqa_core.errors import InputError, RunError
from mqa_core.reporting import format_bytes
from mqa_core.storage.commit import commit_output, finish_commit
from mqa_core.storage.manifest import Inventory
from mqa_core.storage.workspace import INNER_WORKSPACE_NAME, Workspace

# Entries that leave a directory empty for this purpose. A new ext4 volume has the second.
_IGNORED_ENTRIES = (INNER_WORKSPACE_NAME, "lost+found")


def check_disk_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"This needs up to {format_bytes(required_bytes)} of disk in {directory}, "
            f"but {format_bytes(free_bytes)} is free."
        )


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    overwrite: bool

    @property
    def workspace(self) -> Workspace:
        return Workspace.from_output(self.path)

    def check_inputs(self, model_directories: Sequence[Path], text_files: Sequence[Path]) -> None:
        """Refuse an output that overlaps an input or cannot be replaced."""
        directory = self.path.resolve()
        # A model's files may be symbolic links into another directory.
        model_files = (file for model in model_directories for file in model.glob("*"))
        for path in (*model_directories, *model_files, *text_files):
            if path.resolve().is_relative_to(directory):
                raise InputError(f"The output {self.path} is, or contains, the input {path}. Choose another --output.")
        for model in model_directories:
            if directory.is_relative_to(model.resolve()):
                raise InputError(f"The output {self.path} is inside the model {model}. Choose another --output.")
        if directory.is_dir() and Path.cwd().is_relative_to(directory):
            raise InputError(f"The output {self.path} contains the working directory. Choose another --output.")
        if not self.workspace.committing.exists():
            self._check_replaceable()

    def _check_replaceable(self) -> None:
        directory = self.path.resolve()
        if not directory.exists():
            return
        if not os.access(directory, os.W_OK):
            raise InputError(f"Cannot write the output {self.path}: permission denied.")
        if directory.is_dir() and all(entry.name in _IGNORED_ENTRIES for entry in directory.iterdir()):
            return
        if not Inventory.from_directory(directory).is_output:
            raise InputError(f"The output {self.path} exists and this tool did not write it. Choose another --output.")
        if not self.overwrite:
            raise InputError(f"The output {self.path} exists. Choose another --output, or pass --overwrite.")

    def _commit(self, workspace: Workspace) -> None:
        try:
            self._check_replaceable()
            commit_output(workspace, self.path.resolve())
        except (OSError, InputError) as error:
            result = workspace.committing
            if not result.exists():
                # Under a unique name, which no later run deletes.
                result = workspace.staging.replace(tempfile.mkdtemp(prefix="result-", dir=workspace.root))
            raise RunError(f"The finished result is in {result}. It could not be moved: {error}") from error

    @contextmanager
    def stage(self, workspace: Workspace, state_directory: Path) -> Iterator[None]:
        """Lock the output, and commit `workspace.staging` to it if the block succeeds.

        `state_directory` holds this command's resume state. It is deleted after the commit.
        """
        with workspace.lock(self.path):
            if workspace.committing.exists():
                finish_commit(workspace, self.path.resolve())
            self._check_replaceable()
            shutil.rmtree(workspace.staging, ignore_errors=True)
            workspace.staging.mkdir()
            try:
                yield
            except BaseException:
                shutil.rmtree(workspace.staging, ignore_errors=True)
                if not any(state_directory.glob("*.safetensors")):
                    shutil.rmtree(state_directory, ignore_errors=True)
                raise
            self._commit(workspace)
            for directory in (workspace.staging, state_directory):
                shutil.rmtree(directory, ignore_errors=True)
