"""Move a finished checkpoint from the workspace to the output directory, and keep the user's files there."""

import filecmp
import itertools
import shutil
from pathlib import Path

from mqa_core.checkpoint.file_names import CONFIG_FILE, MANIFEST_FILE
from mqa_core.reporting import logger
from mqa_core.storage.atomic import exchange_directories, sync_directory, write_atomically
from mqa_core.storage.json_files import write_json
from mqa_core.storage.manifest import Inventory, read_manifest
from mqa_core.storage.workspace import Workspace


def _back_up_file(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.{index}.bak") for index in itertools.count(1))
    backup = path.rename(next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False)))
    logger.warning(f"{path} was added or edited by someone else, so it is kept as {backup.name}.")


def _remove_previous_output(directory: Path) -> None:
    if (manifest := read_manifest(directory)) and not (directory / MANIFEST_FILE).exists():
        # It was inferred from files that are about to be deleted.
        with write_atomically(directory / MANIFEST_FILE) as temporary_path:
            write_json(temporary_path, manifest)
    inventory = Inventory.from_directory(directory)
    for path in sorted([*inventory.unchanged, *inventory.modified], key=lambda path: path.name != CONFIG_FILE):
        if path in inventory.modified:
            _back_up_file(path)
        else:
            path.unlink()


def finish_commit(workspace: Workspace, directory: Path) -> None:
    """Move the files of `workspace.committing` into `directory`. A second call resumes an interrupted one.

    config.json is removed first and added last, so a mixture of two checkpoints never loads.
    """
    source = workspace.committing
    directory.mkdir(exist_ok=True)
    if (source / MANIFEST_FILE).exists():
        _remove_previous_output(directory)
        shutil.move(source / MANIFEST_FILE, directory / MANIFEST_FILE)
    for path in sorted(filter(Path.is_file, source.rglob("*")), key=lambda path: path.name == CONFIG_FILE):
        destination = directory / path.relative_to(source)
        destination.parent.mkdir(exist_ok=True)
        if destination.exists() and not filecmp.cmp(path, destination, shallow=False):
            _back_up_file(destination)
        shutil.move(path, destination)
    shutil.rmtree(source)


def _exchange_output(staging: Path, directory: Path) -> bool:
    """Replace `directory` atomically, if it holds only this tool's files and its owner and mode can be kept."""
    inventory, old, new = Inventory.from_directory(directory), directory.stat(), staging.stat()
    if not inventory.is_output or inventory.has_user_files or (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        return False
    shutil.copystat(directory, staging)
    return exchange_directories(staging, directory)


def commit_output(workspace: Workspace, directory: Path) -> None:
    """`directory` is a resolved path."""
    if not directory.exists():
        workspace.staging.rename(directory)
        return
    sync_directory(workspace.staging)  # The old output is deleted only once the new one would survive a power failure.
    if not _exchange_output(workspace.staging, directory):
        workspace.staging.rename(workspace.committing)
        finish_commit(workspace, directory)
