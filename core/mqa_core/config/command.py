"""Build a Python function and a command from a declaration of options."""

import dataclasses
import inspect
import json
import shlex
import sys
from collections.abc import Callable
from typing import Any, cast

import click

from mqa_core.config.options import Options, format_flag, get_click_type, is_repeatable, list_values
from mqa_core.config.recipe import load_recipe_options, resolve_recipe
from mqa_core.errors import InputError, RunError
from mqa_core.reporting import configure_verbosity
from mqa_core.runtime.allocator import retain_freed_memory


def accept_keyword_options[**Keywords, Declared: Options, Result](
    declaration: Callable[Keywords, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[Keywords, Result]]:
    """Let a function of one options object take the options as keywords, which override those of a recipe."""

    def decorate(function: Callable[[Declared], Result]) -> Callable[Keywords, Result]:
        def call(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            values: dict[str, Any] = dict(keywords)
            if recipe := values.get("recipe"):
                with configure_verbosity(bool(values.get("quiet"))):
                    values = load_recipe_options(resolve_recipe(str(recipe)), cast(type[Options], declaration), values)
            options = cast(Callable[..., Declared], declaration)(*args, **values)
            with configure_verbosity(options.quiet, options.verbose):
                return function(options)

        call.__name__, call.__qualname__ = function.__name__, function.__qualname__
        call.__module__, call.__doc__ = function.__module__, function.__doc__
        return_type = inspect.signature(function).return_annotation
        call.__dict__["__signature__"] = inspect.signature(declaration).replace(return_annotation=return_type)
        return call

    return decorate


def format_command(section: str, options: dict[str, Any]) -> str:
    """Return the shell command `mqa-<section>` with the `options` that are not None."""
    argv = [f"mqa-{section}"]
    for name, value in options.items():
        for item in list_values(value):
            argv += [format_flag(name), str(item)]
    return shlex.join(argv)


def _format_json(result: Any) -> str:
    """JSON has no Infinity or NaN, so they become null."""
    content = json.loads(json.dumps(dataclasses.asdict(result), default=str), parse_constant=lambda _: None)
    return json.dumps(content, indent=2)


def _build_click_option(field: dataclasses.Field[Any]) -> click.Option:
    # Defaults stay out of click, so that only explicit arguments override a recipe.
    suffix = ""
    if field.metadata["required"]:
        suffix = "  [required]"
    elif field.default not in (None, ()) and field.type is not bool:
        suffix = f"  [default: {field.default}]"
    return click.Option(
        [format_flag(field.name)],
        type=get_click_type(field),
        default=None,
        is_flag=field.type is bool,
        multiple=is_repeatable(field),
        metavar=field.metadata["metavar"],
        help=field.metadata["help"] + suffix,
    )


def build_command(
    declaration: type[Options],
    function: Callable[..., Any],
    format_result: Callable[[Any], str],
    get_failure_message: Callable[[Any], str | None] = lambda _: None,
    should_print: Callable[[], bool] = lambda: True,
) -> click.Command:
    """Return a command that calls `function` and prints its result. A failure message sets exit status 1."""

    def run_command(as_json: bool, **values: Any) -> None:
        retain_freed_memory()
        try:
            result = function(**{name: value for name, value in values.items() if value not in (None, ())})
            if not should_print():
                return
            click.echo(_format_json(result) if as_json else format_result(result))
            if message := get_failure_message(result):
                raise RunError(message)
        except (InputError, RunError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, InputError) else 1)

    # The command's own options come before the inherited ones.
    fields = sorted(dataclasses.fields(declaration), key=lambda field: field.name not in declaration.__annotations__)
    json_flag = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as one JSON object.")
    command = click.Command(
        f"mqa-{declaration.section}",
        callback=run_command,
        params=[*map(_build_click_option, fields), json_flag],
        help=function.__doc__,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    return click.version_option(package_name="mqa-tools")(command)
