"""Options are declared once, as dataclass fields, for the command line, recipes and the Python API."""

import dataclasses
import os
import types
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import click

from mqa_core.errors import InputError

Location = str | os.PathLike[str]


def declare_option(
    default: Any,
    description: str,
    *,
    metavar: str | None = None,
    value_range: click.ParamType | None = None,
    required: bool = False,
    affects_result: bool = True,
) -> Any:
    """`affects_result=False` keeps the option out of saved recipes and lets a resumed run change it."""
    metadata = {
        "help": description,
        "metavar": metavar,
        "value_range": value_range,
        "required": required,
        "affects_result": affects_result,
    }
    return dataclasses.field(default=default, metadata=metadata)


def declare_integer(default: int | None, description: str, *, minimum: int = 1, **settings: Any) -> Any:
    return declare_option(default, description, metavar="N", value_range=click.IntRange(min=minimum), **settings)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def list_values(value: Any) -> list[Any]:
    """Return the values of an option that may be repeated, given once or absent."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def is_repeatable(field: dataclasses.Field[Any]) -> bool:
    return typing.get_origin(field.type) is Sequence


def is_location(field: dataclasses.Field[Any]) -> bool:
    annotation = typing.get_args(field.type)[0] if is_repeatable(field) else field.type
    return os.PathLike[str] in _get_union_members(annotation)


def get_click_type(field: dataclasses.Field[Any]) -> click.ParamType:
    annotation = _get_union_members(field.type)[0]
    if typing.get_origin(annotation) is Literal:
        return click.Choice(typing.get_args(annotation))
    scalar_types = {bool: click.BOOL, int: click.INT, float: click.FLOAT}
    return field.metadata["value_range"] or scalar_types.get(annotation, click.STRING)


def _parse_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """Parse `value` as the command line would, so that 2.5 is not an integer and "3e-4" is a float."""
    if isinstance(value, list | tuple | dict):
        raise InputError(f"{format_flag(field.name)} takes one value, not a {type(value).__name__}.")
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    try:
        parsed = get_click_type(field).convert(text, None, None)
    except click.BadParameter as error:
        raise InputError(f"Invalid value for {format_flag(field.name)}: {error.message}") from None
    if parsed == "" or parsed != parsed:
        raise InputError(f"Invalid value for {format_flag(field.name)}: {text!r}.")
    return os.path.expanduser(parsed) if is_location(field) else parsed  # noqa: PTH111 (Path would drop a "./")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every command."""

    section: ClassVar[str]

    recipe: Location | None = declare_option(
        None, "YAML options, or a bundled recipe. The command line overrides it.", metavar="FILE", affects_result=False
    )
    text_column: str | None = declare_option(
        None, "Column of --data that holds the text or chat messages.", metavar="NAME"
    )
    split: str | None = declare_option(
        None, "Split of a data set.  [default: train, or test in mqa-eval]", metavar="NAME"
    )
    revision: str | None = declare_option(
        None, "Branch, tag or commit of the original model on the hub.", metavar="REV"
    )
    device: str = declare_option("auto", "auto, cpu, cuda, cuda:1, mps, ...", metavar="NAME", affects_result=False)
    dtype: Literal["auto", "float32", "bfloat16"] = declare_option(
        "auto", "Type to compute in. Written weights keep their own type."
    )
    seed: int = declare_option(0, "Seed of every random choice.", metavar="N", value_range=click.IntRange(0, 2**32 - 1))
    quiet: bool = declare_option(False, "Print no progress and no warnings.", affects_result=False)
    verbose: bool = declare_option(False, "Also log the validation metrics of each stage.", affects_result=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None:
                value = field.default
            elif is_repeatable(field):
                value = tuple(_parse_value(field, item) for item in list_values(value))
            else:
                value = _parse_value(field, value)
            if field.metadata["required"] and value is None:
                raise InputError(f"Missing option {format_flag(field.name)}.")
            object.__setattr__(self, field.name, value)

    def get_settings(self) -> dict[str, Any]:
        """Return the options that affect the result."""
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.metadata["affects_result"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """The options of a command that trains on text and writes a checkpoint."""

    data: Sequence[Location] = declare_option(
        (),
        "Text or chats: a file, directory, glob or hub data set. Repeat to mix. Without it, the original samples text.",
        metavar="SRC",
    )
    data_weight: Sequence[float] = declare_option(
        (),
        "Relative token count of each --data, in order.  [default: equal]",
        metavar="W",
        value_range=click.FloatRange(0, 2**30, min_open=True),
    )
    minutes: float | None = declare_option(
        None,
        "Size the run to take about this long. The recipe records the chosen size.",
        metavar="N",
        value_range=click.FloatRange(0, 2**20, min_open=True),
        affects_result=False,
    )
    output: Location | None = declare_option(None, "Directory to write.", metavar="DIR", affects_result=False)
    overwrite: bool = declare_option(False, "Replace the files that this tool wrote there.", affects_result=False)

    def get_shared_arguments(self) -> dict[str, Any]:
        """Return the options that the next command should keep. Those at their default are None."""
        names = ("data", "data_weight", "text_column", "split", "revision", "device", "dtype")
        return {
            name: None if getattr(self, name) == getattr(type(self), name) else getattr(self, name) for name in names
        }
