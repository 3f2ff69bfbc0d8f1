"""Atomic replacement of files and directories."""

import ctypes
import glob
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sync_directory(directory: Path) -> None:
    """Flush every file below `directory` to disk."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        process_id = stale_path.suffixes[-2][1:]
        if process_id.isdigit() and not psutil.pid_exists(int(process_id)):
            stale_path.unlink(missing_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def exchange_directories(first: Path, second: Path) -> bool:
    """Exchange two directories atomically. Return False if the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE))
