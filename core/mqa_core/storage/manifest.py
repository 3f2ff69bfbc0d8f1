"""The manifest of an output directory, which separates the files that this tool wrote from the user's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mqa_core.checkpoint.file_names import (
    CARD_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    RECIPE_FILE,
    WEIGHTS_FILE,
)
from mqa_core.errors import InputError
from mqa_core.storage.hashing import hash_file_samples
from mqa_core.storage.json_files import read_json, write_json

FORMAT_VERSION = 1
# What an output from before manifests can hold, except licence files, which the user may have added.
_UNLISTED_OUTPUT_PATTERNS = (
    *(CONFIG_FILE, CARD_FILE, RECIPE_FILE, METRICS_FILE, WEIGHTS_FILE, INDEX_FILE, "model-?????-of-?????.safetensors"),
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "spiece.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json"),
)


def _hash_by_name(directory: Path, paths: list[Path]) -> dict[str, str]:
    return {path.relative_to(directory).as_posix(): hash_file_samples([path]) for path in paths if path.is_file()}


def write_manifest(directory: Path, text_ids: set[str]) -> None:
    """List the files in `directory`, and the `text_ids` of all text that the checkpoint was trained on."""
    files = _hash_by_name(directory, sorted(directory.rglob("*")))
    write_json(directory / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "files": files, "text": sorted(text_ids)})


@contextmanager
def update_listed_file(path: Path) -> Iterator[None]:
    """Record this tool's change to `path`, unless the user had changed it too: then it must stay theirs."""
    manifest = read_manifest(path.parent)
    is_unchanged = path.is_file() and manifest.get("files", {}).get(path.name) == hash_file_samples([path])
    yield
    if is_unchanged:
        manifest["files"][path.name] = hash_file_samples([path])
        write_json(path.parent / MANIFEST_FILE, {"format_version": FORMAT_VERSION} | manifest)


def _is_unlisted_output(directory: Path) -> bool:
    """Such an output has this tool's tag in its model card, and a recipe from before lineages were recorded."""
    try:
        card_lines, recipe_lines = ((directory / name).read_bytes().splitlines() for name in (CARD_FILE, RECIPE_FILE))
    except OSError:
        return False
    return b"- mqa-tools" in card_lines and b"lineage:" not in recipe_lines


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest, which is inferred for an output that has none, or {} for any other directory."""
    with suppress(InputError):
        manifest = read_json(directory / MANIFEST_FILE)
        return manifest if isinstance(manifest.get("files"), dict) else {}
    if _is_unlisted_output(directory):
        paths = [path for pattern in _UNLISTED_OUTPUT_PATTERNS for path in directory.glob(pattern)]
        return {"files": _hash_by_name(directory, paths)}
    return {}


@dataclass(frozen=True)
class Inventory:
    """The files of a directory that its manifest lists, by whether they still have the listed hash."""

    directory: Path
    unchanged: list[Path]
    modified: list[Path]

    @classmethod
    def from_directory(cls, directory: Path) -> "Inventory":
        """`directory` is a resolved path."""
        inventory = cls(directory, [], [])
        for name, expected_hash in read_manifest(directory).get("files", {}).items():
            path = directory / name
            if path.is_file() and path.parent.resolve().is_relative_to(directory):
                is_unchanged = hash_file_samples([path]) == expected_hash
                (inventory.unchanged if is_unchanged else inventory.modified).append(path)
        return inventory

    @property
    def is_output(self) -> bool:
        """A recipe or a manifest that was copied into another model's directory does not make that an output."""
        has_checkpoint = any(path.name == CONFIG_FILE or path.suffix == ".safetensors" for path in self.unchanged)
        return has_checkpoint and (self.directory / RECIPE_FILE).is_file()

    @property
    def has_user_files(self) -> bool:
        written = {self.directory / MANIFEST_FILE, *self.unchanged, *(path.parent for path in self.unchanged)}
        return any(path not in written for path in self.directory.rglob("*"))
