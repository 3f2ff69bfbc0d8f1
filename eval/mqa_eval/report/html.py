"""The report as one HTML file, with no scripts and no external resources."""

import base64
import os
from pathlib import Path

from mqa_core.errors import InputError
from mqa_core.storage.atomic import write_atomically
from mqa_eval.report.tables import build_tables, format_notes, format_summary
from mqa_eval.results import Evaluation

_GENERATOR_TAG = b'<meta name="generator" content="mqa-eval">'


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(512)


def check_report_path(path: Path, overwrite: bool) -> None:
    if path.exists():
        if not path.is_file() or not _is_report(path):
            raise InputError(f"{path} exists and this tool did not write it. Choose another --html.")
        if not overwrite:
            raise InputError(f"{path} exists. Choose another --html, or pass --overwrite.")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def write_report(
    path: Path, evaluation: Evaluation, student_directories: dict[str, Path], continuations: dict[str, list[str]]
) -> None:
    """`evaluation` is redacted, and the dictionaries are by the names that it has."""
    import jinja2

    from mqa_eval.evaluators.generations import EXAMPLE_PROMPTS
    from mqa_eval.report.plots import build_plots

    plots = build_plots(evaluation, student_directories)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    content = environment.get_template("template.html").render(
        evaluation=evaluation,
        summary=format_summary(evaluation),
        tables=build_tables(evaluation),
        notes=format_notes(evaluation),
        plots=[(plot.title, base64.b64encode(plot.svg).decode()) for plot in plots],
        prompts=EXAMPLE_PROMPTS,
        continuations=continuations.items(),
    )
    with write_atomically(path.resolve()) as temporary_path:
        temporary_path.write_text(content, encoding="utf-8")
