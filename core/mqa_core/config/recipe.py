"""Read recipes: YAML files with a section of options for each command."""

import dataclasses
import difflib
import glob
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from mqa_core.config.input_references import is_input_reference, resolve_input_reference
from mqa_core.config.options import Location, Options, is_location, list_values
from mqa_core.errors import InputError

LINEAGE_SECTION = "lineage"
_SECTIONS = ("convert", "distill", "eval", LINEAGE_SECTION)
_MAX_RECIPE_BYTES = 2**16
# Overriding an input also discards the option that qualifies it.
_QUALIFIERS = {"split": ["data"], "data_weight": ["data"], "revision": ["model", "teacher"]}
_BUNDLED_RECIPES = Path(__file__).parents[1] / "recipes"


class _RecipeLoader(yaml.SafeLoader):
    """Keeps scalars as text for each option to parse, and rejects duplicate keys, which PyYAML overwrites."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value.replace("-", "_") for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"it gives {duplicates[0]} twice")
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return "inf" if node.value.lower() == ".inf" else node.value


for _tag in ("bool", "int", "float", "timestamp"):
    _RecipeLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _RecipeLoader.construct_text)


def resolve_recipe(recipe: Location) -> Path:
    """`recipe` is a file, or the name of a bundled recipe."""
    path, bundled = Path(recipe).expanduser(), {file.stem: file for file in _BUNDLED_RECIPES.glob("*.yaml")}
    if not path.exists() and str(recipe) not in bundled:
        raise InputError(f"The recipe {recipe} does not exist. Bundled recipes: {', '.join(sorted(bundled))}.")
    return path if path.is_file() else bundled.get(str(recipe), path)


def _validate_key(key: object, names: Collection[str], context: str) -> str:
    name = str(key).replace("-", "_")
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        raise InputError(f"{context} has the unknown key {key!r}. The nearest is {nearest!r}.")
    return name


def _validate_mapping(content: object, names: Collection[str], context: str) -> dict[str, Any]:
    if not isinstance(content, dict | None):
        raise InputError(f"{context} must hold keys and values.")
    return {_validate_key(key, names, context): value for key, value in (content or {}).items()}


def read_recipe(path: Path, loader: type[yaml.SafeLoader] = _RecipeLoader) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_RECIPE_BYTES:
            raise ValueError(f"it is larger than {_MAX_RECIPE_BYTES:,} bytes")
        content = yaml.load(path.read_bytes(), loader)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read the recipe {path}: {error}") from None
    return _validate_mapping(content, _SECTIONS, f"The recipe {path}")


def _resolve_relative_path(directory: Path, value: Any, is_output: bool) -> Any:
    """Resolve a path against `directory`. Hub ids and short names are returned unchanged."""
    if not isinstance(value, str) or value.startswith("~"):
        return value
    path = directory / value
    if glob.has_magic(value) and not (is_output or path.exists()):
        return str(Path(glob.escape(str(directory))) / value)
    return str(path) if is_output or value.startswith(".") or path.exists() else value


def load_recipe_options(path: Path, declaration: type[Options], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's options for one command, updated with `overrides`."""
    fields = {field.name: field for field in dataclasses.fields(declaration) if field.name != "recipe"}
    section = read_recipe(path).get(declaration.section)
    values = _validate_mapping(section, fields, f"The {declaration.section} section of {path}")
    for name, value in values.items():
        if is_location(fields[name]):
            given = list_values(overrides[name]) if name in overrides else None
            items = [
                resolve_input_reference(name, item, path, None if given is None else given[index : index + 1])
                if is_input_reference(item)
                else _resolve_relative_path(path.absolute().parent, item, name in ("output", "html"))
                for index, item in enumerate(list_values(value))
            ]
            values[name] = items if isinstance(value, list) else next(iter(items), None)
    for qualifier, names in _QUALIFIERS.items():
        for name in {*names} & overrides.keys() & values.keys():
            if [*map(str, list_values(overrides[name]))] != [*map(str, list_values(values[name]))]:
                values.pop(qualifier, None)
    return values | overrides
