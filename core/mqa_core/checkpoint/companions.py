"""Copy the tokenizer, template and licence files of a checkpoint, without the local paths that they may record."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from mqa_core.checkpoint.file_names import find_companion_files
from mqa_core.errors import InputError
from mqa_core.storage.json_files import read_json, write_json

_MAX_TOKENIZER_BYTES = 2**28
_PATH_KEY = re.compile(r".*(_path|_file|_dir)|model_name")


def remove_local_paths(content: Any) -> Any:
    """Drop the entries in which transformers and trainers record where a model was loaded from."""
    if not isinstance(content, dict):
        return content
    return {
        key: remove_local_paths(value)
        for key, value in content.items()
        if not (_PATH_KEY.fullmatch(key) and isinstance(value, str) and re.search(r"[/\\]", value))
    }


def read_companion_json(directory: Path) -> dict[str, dict[str, Any]]:
    """Return the content of each JSON companion by file name. Raises InputError for the first damaged one."""
    paths = [path for path in find_companion_files(directory) if path.suffix == ".json"]
    return {path.name: read_json(path, _MAX_TOKENIZER_BYTES) for path in paths}


def copy_companion_files(source_directory: Path, output_directory: Path) -> None:
    for path in find_companion_files(source_directory):
        destination = output_directory / path.relative_to(source_directory)
        destination.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, destination)
    remove_paths_from_configs(output_directory)


def remove_paths_from_configs(directory: Path) -> None:
    for path in directory.glob("*_config.json"):
        with suppress(InputError):  # transformers ignores a damaged generation config.
            content = read_json(path)
            if (cleaned := remove_local_paths(content)) != content:
                write_json(path, cleaned)
