"""Find the data files of a path, a glob or a data set's directory, and their splits."""

import glob
import re
from collections import defaultdict
from pathlib import Path

from mqa_core.checkpoint.file_names import find_metadata_files
from mqa_core.data.readers import COMPRESSION_MODULES, FILE_FORMATS, get_file_format
from mqa_core.data.splits import EVALUATION_WORDS, TRAINING_WORDS
from mqa_core.errors import InputError

_REPOSITORY_FILE = re.compile(
    r"(licen[cs]e|copying|notice|changelog|contributing|code_of_conduct|citation)([-_.].*)?\.(md|txt)"
    r"|readme[-_.].*\.(md|txt)|dataset_(info|infos|dict)\.json|cache-[0-9a-f_]+(of_\d+)?\.arrow",
    re.IGNORECASE,
)
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def find_candidate_files(name: str) -> tuple[Path, ...]:
    """Return every file of a known format, or () if `name` is no local path."""
    path = Path(name)
    formats = f"{', '.join(FILE_FORMATS)}, each plain or as {', '.join(COMPRESSION_MODULES)}"
    if path.is_file():
        if not get_file_format(path):
            raise InputError(f"{name} has no known format. Use {formats}.")
        return (path,)
    if not path.is_dir() and not glob.has_magic(name):
        return ()
    pattern = f"{glob.escape(name)}/**" if path.is_dir() else name
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    files = [file for file in matches if file.is_file() and get_file_format(file) and file.stem.upper() != "README"]
    # The directory may also hold the model, or the output of an earlier command.
    excluded = set().union(*map(find_metadata_files, {file.parent for file in files}))
    candidates = tuple(file for file in files if file not in excluded)
    if not remove_repository_files(name, candidates):
        raise InputError(f"{name} holds no data file. Use {formats}.")
    return candidates


def _is_repository_file(path: Path) -> bool:
    is_saved_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return is_saved_state or bool(_REPOSITORY_FILE.fullmatch(path.name))


def remove_repository_files(name: str, files: tuple[Path, ...]) -> tuple[Path, ...]:
    """Licences and a data set's own metadata are data only if `name` is that very file."""
    return tuple(file for file in files if file == Path(name) or not _is_repository_file(file))


def _get_split_name(directory: Path, file: Path) -> str | None:
    relative = file.relative_to(directory)
    if (directory / "dataset_dict.json").exists():
        return relative.parts[0]
    words = re.split(r"[^a-z]+", relative.as_posix().lower())
    word = next((word for word in words if word in (*TRAINING_WORDS, *EVALUATION_WORDS)), None)
    shard = _SHARD_NAME.match(file.name)
    return shard[1] if shard and word and word in shard[1].lower() else word


def group_by_split(directory: Path, files: tuple[Path, ...], is_requested: bool) -> dict[str | None, list[Path]]:
    """Return {} unless the names mark splits. One file called test-plan.md among others does not make a split."""
    groups = defaultdict(list)
    for file in files:
        groups[_get_split_name(directory, file)].append(file)
    names = [name for name in groups if name]
    has_training_split = any(word in name for name in names for word in TRAINING_WORDS)
    is_split = (len(names) > 1 and (has_training_split or None not in groups)) or (is_requested and names)
    return dict(groups) if is_split else {}


def check_single_configuration(directory: Path, files: tuple[Path, ...]) -> None:
    """The configurations of a data set repository are different data sets, which the hub never merges."""
    card = directory / "README.md"
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    names = set(re.findall(r"^- config_name: *['\"]?([^\s'\"]+)", text, re.MULTILINE))
    if len(found := sorted(names & {part for file in files for part in file.relative_to(directory).parts})) > 1:
        raise InputError(f"{directory} holds the configurations {', '.join(found)}. Give the directory of one.")
