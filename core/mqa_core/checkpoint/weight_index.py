"""Find the weight files that transformers would load from a directory."""

from pathlib import Path
from typing import Any

from mqa_core.checkpoint.file_names import CONFIG_FILE, WEIGHT_FORMATS
from mqa_core.errors import InputError
from mqa_core.storage.json_files import read_json

WEIGHTS_CONFIG_KEY = "transformers_weights"
_LEGACY_PICKLE_MAGIC = bytes.fromhex("80028a0a6cfc9c46")


def get_weight_file_candidates(directory: Path, config: dict[str, Any]) -> list[str]:
    """Return the names of weight files and shard indexes, in order of preference."""
    name = config.get(WEIGHTS_CONFIG_KEY)
    if name is None:
        return [name for names in WEIGHT_FORMATS for name in names]
    if Path(str(name)).name != name or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise InputError(f"{WEIGHTS_CONFIG_KEY} in {directory / CONFIG_FILE} must name a safetensors file beside it.")
    return [name]


def read_shard_names(index_path: Path) -> list[str]:
    weight_map, suffix = read_json(index_path).get("weight_map"), index_path.suffixes[-3]
    if not weight_map or not isinstance(weight_map, dict):
        raise InputError(f"{index_path} has no weight_map.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(suffix):
            raise InputError(f"{index_path} points to {name!r}, which is not a {suffix} file in its directory.")
    return names


def _check_weight_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"The weights file {path} is missing.")
    with path.open("rb") as file:
        magic = file.read(8)
    if magic == b"version ":
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its directory.")
    if magic == _LEGACY_PICKLE_MAGIC:
        raise InputError(
            f"{path} has the format of PyTorch before 1.6, which torch cannot read safely. If you trust the file, "
            "save it again: torch.save(torch.load(FILE, weights_only=False), FILE)"
        )
    return path


def find_weight_files(directory: Path, config: dict[str, Any]) -> list[Path]:
    candidates = get_weight_file_candidates(directory, config)
    path = next((directory / name for name in candidates if (directory / name).exists()), None)
    if path is None:
        raise InputError(f"{directory} has no weights: it lacks {' and '.join(candidates[::2])}.")
    if path.suffix != ".json":
        return [_check_weight_file(path)]
    shard_paths = [_check_weight_file(directory / name) for name in read_shard_names(path)]
    if not isinstance(read_json(path).get("metadata"), dict):
        raise InputError(f'{path} has no "metadata" object, which transformers requires.')
    return shard_paths
