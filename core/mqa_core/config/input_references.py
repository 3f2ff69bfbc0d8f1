"""A saved recipe is published, so it refers to a local input by name and hash and not by path."""

from pathlib import Path

from mqa_core.checkpoint.source import Source, resolve_model_source
from mqa_core.config.options import Location, format_flag
from mqa_core.data.corpus import Corpus, resolve_corpus
from mqa_core.errors import InputError
from mqa_core.reporting import logger

InputReference = dict[str, str | None]


def create_input_reference(source: Source | Corpus) -> InputReference | str:
    """Return the hub id of `source`, or the name and hash of its local files."""
    return {"name": source.public_name, "hash": source.content_hash} if source.is_local else source.name


def is_input_reference(value: object) -> bool:
    return isinstance(value, dict) and set(value) == {"name", "hash"}


def _has_hash(option_name: str, location: Location, expected_hash: str | None) -> bool:
    try:
        source = resolve_corpus(location) if option_name == "data" else resolve_model_source(location)
        return source.content_hash == expected_hash
    except InputError:
        return False


def resolve_input_reference(
    option_name: str, reference: InputReference, recipe_path: Path, override: list[Location] | None
) -> Location | None:
    """Return the override, or an input of that name and hash in the working directory or beside the checkpoint.

    `override` is None if the option was not given, and otherwise has at most one location.
    """
    flag, name, expected_hash = format_flag(option_name), Path(str(reference["name"])).name, reference["hash"]
    if override is not None:
        location = next(iter(override), None)
        if location and Path(location).exists() and not _has_hash(option_name, location, expected_hash):
            logger.warning(f"{flag} {location} differs from {name}, which {recipe_path} was saved with.")
        return location
    for directory in (Path.cwd(), recipe_path.absolute().parent.parent):
        if _has_hash(option_name, directory / name, expected_hash):
            return directory / name
    raise InputError(f"{recipe_path} needs the local input {name} (hash {expected_hash}). Give its path with {flag}.")
