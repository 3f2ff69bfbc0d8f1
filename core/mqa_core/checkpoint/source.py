"""Resolve a model from a directory, a hub id or a short name, and fetch only the files that are needed."""

import glob
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mqa_core.checkpoint.file_names import CARD_FILE, COMPANION_PATTERNS, CONFIG_FILE, LICENSE_PATTERNS
from mqa_core.checkpoint.hub import ADAPTER_ADVICE, download_config, download_files
from mqa_core.checkpoint.weight_index import find_weight_files, get_weight_file_candidates, read_shard_names
from mqa_core.config.options import Location
from mqa_core.errors import InputError
from mqa_core.reporting import logger
from mqa_core.storage.hashing import hash_files
from mqa_core.storage.json_files import read_json

SHORT_NAMES = {"llama": "HuggingFaceTB/SmolLM2-1.7B"}
_METADATA_PATTERNS = (*COMPANION_PATTERNS, *LICENSE_PATTERNS, CARD_FILE, "mqa_*")


@dataclass(frozen=True)
class Source:
    """A model whose config is on disk. Its other files may still be on the hub, at `commit`."""

    name: str
    directory: Path
    commit: str | None = None

    @property
    def is_local(self) -> bool:
        return self.commit is None

    @property
    def base_name(self) -> str:
        if not self.is_local:
            return self.name.split("/")[-1]
        return Path(self.name).name.strip(".") or self.directory.resolve().name

    @property
    def public_name(self) -> str:
        """A name without the user's parent directories."""
        return self.base_name if self.is_local else self.name

    @property
    def config_path(self) -> Path:
        return self.directory / CONFIG_FILE

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.config_path)

    @property
    def stored_dtype(self) -> str:
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "unknown")

    def _list_missing_weights(self) -> list[str]:
        """Return the missing shards of the preferred format on disk, or every candidate if there is none."""
        candidates = get_weight_file_candidates(self.directory, self.config)
        for path in filter(Path.exists, map(self.directory.joinpath, candidates)):
            names = read_shard_names(path) if path.suffix == ".json" else []
            return [name for name in names if not (self.directory / name).exists()]
        return candidates

    @cached_property
    def metadata_directory(self) -> Path:
        """`directory`, after the tokenizer and other small files were downloaded."""
        if self.commit:
            # A model that transformers has cached lacks its README, and must still load offline.
            is_cached = not self._list_missing_weights()
            download_files(self.name, self.commit, _METADATA_PATTERNS, required=not is_cached, show_progress=False)
        return self.directory

    @cached_property
    def weight_paths(self) -> list[Path]:
        """The weight files, which are downloaded in one format only."""
        directory = self.metadata_directory
        if self.commit:
            candidates = get_weight_file_candidates(directory, self.config)
            for candidate in candidates:
                if not any((directory / name).exists() for name in candidates):
                    download_files(self.name, self.commit, [glob.escape(candidate)])
            if (missing := self._list_missing_weights()) and missing != candidates:
                download_files(self.name, self.commit, map(glob.escape, missing))
        return find_weight_files(directory, self.config)

    @cached_property
    def content_hash(self) -> str:
        return hash_files(self.weight_paths)


def resolve_model_source(model: Location, revision: str | None = None) -> Source:
    name = str(model)
    directory = Path(name)
    if directory.is_dir():
        if not (directory / CONFIG_FILE).is_file():
            raise InputError(f"The directory {name} has no {CONFIG_FILE}, so it is no checkpoint. {ADAPTER_ADVICE}")
        return Source(name, directory)
    if directory.exists():
        raise InputError(f"{name} is a file. Give the checkpoint's directory.")
    if directory.is_absolute() or name.startswith("."):
        raise InputError(f"The directory {name} does not exist.")
    if name in SHORT_NAMES:
        logger.info(f"{name} is {SHORT_NAMES[name]}")
        name = SHORT_NAMES[name]
    snapshot = download_config(name, revision)
    return Source(name, snapshot, commit=snapshot.name)
