"""The steps that produced a checkpoint, which its recipe records. Nothing here holds a local path."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import yaml

from mqa_core.checkpoint.file_names import CARD_FILE, RECIPE_FILE
from mqa_core.checkpoint.source import Source
from mqa_core.config.input_references import create_input_reference
from mqa_core.config.options import Options
from mqa_core.config.recipe import LINEAGE_SECTION, read_recipe
from mqa_core.data.corpus import format_hub_text_id, resolve_corpus
from mqa_core.data.mixture import CorpusMixture
from mqa_core.errors import InputError
from mqa_core.reporting import logger
from mqa_core.storage.manifest import read_manifest

_INPUT_OPTIONS = ("model", "teacher", "student", "data")


@dataclass(frozen=True)
class LineageStep:
    command: str
    options: dict[str, Any]
    base_hash: str | None  # Of the weights of --model or --teacher.
    tokens: int  # Of calibration or training text.


def create_lineage_step(
    options: Options, base: Source, models: dict[str, Source], data: CorpusMixture | None, token_count: int
) -> LineageStep:
    """`models` are the resolved models by option name."""
    settings = options.get_settings() | {"revision": base.commit}
    settings |= {name: create_input_reference(source) for name, source in models.items()}
    references = list(map(create_input_reference, data.corpora if data else ()))
    settings |= {"data": references[0] if len(references) == 1 else references, "split": data and data.split}
    saved = {name: value for name, value in settings.items() if value not in (None, (), [])}
    return LineageStep(options.section, saved, base.content_hash, token_count)


def _is_absolute_path(value: object) -> bool:
    return PurePosixPath(str(value)).is_absolute() or PureWindowsPath(str(value)).is_absolute()


def _read_saved_recipe(source: Source) -> dict[str, Any]:
    path = source.metadata_directory / RECIPE_FILE
    try:
        return read_recipe(path, yaml.SafeLoader) if path.exists() else {}
    except InputError as error:
        logger.warning(f"The lineage of {source.name} is unknown. {error}")
        return {}


def read_unversioned_sections(source: Source) -> dict[str, dict[str, Any]]:
    """Return the sections of a recipe that has no lineage. They name local inputs by absolute path."""
    recipe = _read_saved_recipe(source)
    commands = () if LINEAGE_SECTION in recipe else ("convert", "distill")
    return {command: recipe[command] for command in commands if isinstance(recipe.get(command), dict)}


def _migrate_section(source: Source, command: str, options: dict[str, Any]) -> LineageStep:
    references = {
        name: {"name": PureWindowsPath(str(value)).name, "hash": None}
        for name, value in options.items()
        if name in _INPUT_OPTIONS and _is_absolute_path(value)
    }
    token_count = options.get("tokens", 0) if options.get("method") == "fit" else 0
    with suppress(OSError):
        card = (source.directory / CARD_FILE).read_text(encoding="utf-8", errors="replace")
        if command == "distill" and (match := re.search(r"distilled for (\d[\d,]*) tokens", card)):
            token_count = int(match[1].replace(",", ""))
    saved = {name: value for name, value in options.items() if name != "output"}
    return LineageStep(command, saved | references, None, token_count)


def read_lineage(source: Source) -> list[LineageStep]:
    """Return the steps from first to last, or [] if this tool did not write `source`."""
    try:
        steps = [LineageStep(**step) for step in _read_saved_recipe(source).get(LINEAGE_SECTION) or ()]
    except TypeError:
        raise InputError(f"The lineage in {source.directory / RECIPE_FILE} is damaged.") from None
    return steps or [_migrate_section(source, *section) for section in read_unversioned_sections(source).items()]


def read_training_text_ids(source: Source) -> set[str]:
    """Return the `Corpus.text_ids` of all text that any step of the lineage trained on."""
    if (text_ids := read_manifest(source.metadata_directory).get("text")) is not None:
        return set(text_ids)
    found: set[str] = set()
    for options in read_unversioned_sections(source).values():
        if (data := options.get("data")) and options.get("method") != "mean":
            with suppress(InputError):  # The files may be on another machine.
                found |= (
                    resolve_corpus(data).text_ids if _is_absolute_path(data) else {format_hub_text_id(data, "train")}
                )
    return found


def write_recipe(directory: Path, lineage: list[LineageStep]) -> None:
    """The `convert` and `distill` sections repeat the latest steps, so that --recipe reproduces them."""
    sections: dict[str, Any] = {}
    for step in lineage:
        sections = ({} if step.command == "convert" else sections) | {step.command: step.options}
    sections[LINEAGE_SECTION] = list(map(asdict, lineage))
    # The round trip through JSON removes shared objects, which YAML would write as aliases.
    content = yaml.safe_dump(json.loads(json.dumps(sections, default=str)), sort_keys=False, allow_unicode=True)
    (directory / RECIPE_FILE).write_text(content, encoding="utf-8")
