"""Write a copy of a checkpoint with some tensors replaced or removed."""

import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.companions import copy_companion_files, remove_local_paths
from mqa_core.checkpoint.file_names import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from mqa_core.checkpoint.reader import Checkpoint, Shard
from mqa_core.checkpoint.safetensors_io import TensorReference, create_lazy_tensor, write_shard
from mqa_core.checkpoint.weight_index import WEIGHTS_CONFIG_KEY
from mqa_core.reporting import create_progress_bar
from mqa_core.storage.json_files import write_json

# New values by canonical name. None removes the tensor.
Replacements = Mapping[str, TensorReference | None]

_REMOVED_CONFIG_KEYS = ("auto_map", "_name_or_path", WEIGHTS_CONFIG_KEY)


def _replace_tensors(checkpoint: Checkpoint, shard: Shard, replacements: Replacements) -> Shard:
    tensors = {}
    for name, old in shard.items():
        if new := replacements.get(checkpoint.get_canonical_name(name), old):
            tensors[name] = old if new is old else create_lazy_tensor(old, new.shape, new.load_array)
    return tensors


def write_checkpoint(checkpoint: Checkpoint, replacements: Replacements, target: Architecture, directory: Path) -> None:
    """Replacements are stored in the dtypes of the tensors that they replace. The rest is copied byte for byte."""
    shards = [shard for old in checkpoint.shards if (shard := _replace_tensors(checkpoint, old, replacements))]
    file_names = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    tensors = [tensor for shard in shards for tensor in shard.values()]
    total_size = sum(tensor.byte_count for tensor in tensors)
    with create_progress_bar("Writing", total=total_size, unit="B", unit_scale=True) as bar:
        for file_name, shard in zip(file_names, shards, strict=True):
            write_shard(directory / (file_name if len(shards) > 1 else WEIGHTS_FILE), shard, bar.update)
    if len(shards) > 1:
        weight_map = {name: file_name for file_name, shard in zip(file_names, shards, strict=True) for name in shard}
        metadata = {"total_parameters": sum(math.prod(tensor.shape) for tensor in tensors), "total_size": total_size}
        write_json(directory / INDEX_FILE, {"metadata": metadata, "weight_map": weight_map})
    config = {key: value for key, value in target.config.items() if key not in _REMOVED_CONFIG_KEYS}
    if code_file := target.family.code_file:  # Always this package's own, and never the source's.
        (directory / code_file).write_bytes(files("mqa_core").joinpath("modeling", code_file).read_bytes())
        config["auto_map"] = dict(target.family.auto_map)
    write_json(directory / CONFIG_FILE, remove_local_paths(config))
    copy_companion_files(checkpoint.source.directory, directory)
