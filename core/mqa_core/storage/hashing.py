"""Content hashes. They do not depend on a file's name or location."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import xxhash

_SAMPLED_BLOCK_COUNT = 64


def hash_files(paths: Iterable[Path]) -> str:
    """Hash every byte. XXH3 runs at the speed of the page cache."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_file_samples(paths: Iterable[Path], block_bytes: int = 2**14) -> str:
    """Hash each file's size and 64 evenly spaced blocks, in constant time. A smaller file is hashed whole."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(block_bytes, size // _SAMPLED_BLOCK_COUNT)):
                file.seek(offset)
                digest.update(file.read(block_bytes))
    return digest.hexdigest()[:16]


def hash_bytes(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)
