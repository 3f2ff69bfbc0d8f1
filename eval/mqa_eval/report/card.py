"""Write a student's measurements into its model card."""

import os
import re
from dataclasses import replace
from typing import Any

from mqa_core.checkpoint.file_names import CARD_FILE
from mqa_core.checkpoint.source import Source
from mqa_core.errors import InputError
from mqa_core.storage.atomic import write_atomically
from mqa_core.storage.manifest import update_listed_file
from mqa_eval.report.tables import Table, build_tables, format_notes
from mqa_eval.results import Evaluation

_START, _END = b"<!-- mqa-eval: start -->", b"<!-- mqa-eval: end -->"


def check_card(student: Source) -> None:
    if not student.is_local or (student.directory / CARD_FILE).is_symlink():
        raise InputError(f"--update-card needs a local --student with its own files, and {student.name} is not one.")
    if not os.access(student.directory, os.W_OK):
        raise InputError(f"--update-card cannot write to {student.directory}.")


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~!#@:{}]", r"\\\g<0>", " ".join(text.split()))


def _format_table(table: Table) -> str:
    from tabulate import tabulate

    rows = [{name: _escape_markdown(cell) for name, cell in row.items()} for row in table.rows]
    return f"**{_escape_markdown(table.title)}**\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}"


def update_card(student: Source, evaluation: Evaluation, name: str) -> None:
    """`evaluation` is redacted, and has the student under `name`. The rest of the card is kept byte for byte."""
    names = (name, evaluation.teacher.name)
    lists: dict[str, Any] = {
        field: [item for item in getattr(evaluation, field) if item.student in names]
        for field in Evaluation.RESULT_FIELDS
    }
    evaluation = replace(
        evaluation,
        students=[info for info in evaluation.students if info.name == name],
        **lists,
    )
    blocks = [
        "## Measured with mqa-eval",
        *map(_format_table, build_tables(evaluation)),
        *map(_escape_markdown, format_notes(evaluation)),
    ]
    section, path = b"\n\n".join([_START, *map(str.encode, blocks), _END]), student.directory / CARD_FILE
    content = path.read_bytes() if path.exists() else b""
    # Only a start marker with no other before its end marker, so that a stray one never deletes the user's text.
    content, count = re.subn(b"(?s)%b((?!%b).)*?%b" % (_START, _START, _END), lambda _: section, content, count=1)
    with update_listed_file(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content if count else content + b"\n" + section + b"\n")
