"""Find the document in each row of a table: text, a conversation, or a prompt with its answer."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from mqa_core.data.conversations import (
    Conversation,
    check_unicode,
    is_message_list,
    parse_conversation,
    parse_serialized,
)
from mqa_core.data.readers import Row
from mqa_core.errors import InputError

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_DOCUMENT_COLUMNS = ("text", "content", *_CHAT_COLUMNS)
_PROMPT_COLUMNS, _INPUT_COLUMNS = ("prompt", "instruction"), ("input", "context")
_ANSWER_COLUMNS = ("completion", "output", "response")
_PAIR_COLUMNS = (
    *(("source", "target"), ("source_text", "target_text"), ("src", "tgt")),
    *(("input", "target"), ("inputs", "targets"), ("input_text", "target_text"), ("input", "output")),
)
_METADATA_COLUMN = re.compile(r"|unnamed: 0|(.*[_ ])?(id|idx|index|uuid|url|timestamp|date)|system|tools|functions")
_SAMPLE_ROWS = 100
_MAX_COLUMN_NAME_WORDS = 3


def _normalize_name(column: str) -> str:
    return column.strip().lower()


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [])


def _list_content_columns(cells: dict[str, Any]) -> list[str]:
    columns = (column for column, value in cells.items() if isinstance(value, str | list | None))
    return [column for column in columns if not _METADATA_COLUMN.fullmatch(_normalize_name(column))]


def _create_column_error(location: str, columns: Iterable[str]) -> InputError:
    return InputError(f"{location}: name the text column with --text-column. The columns are: {', '.join(columns)}.")


def _find_pair_columns(cells: dict[str, Any]) -> tuple[str, str] | None:
    """Return the normalized names of the source and target columns, if `cells` has no other known ones."""
    if {*map(_normalize_name, cells)} & {*_DOCUMENT_COLUMNS, *_PROMPT_COLUMNS}:
        return None
    names = {*map(_normalize_name, _list_content_columns(cells))}
    return next((pair for pair in _PAIR_COLUMNS if {*pair} <= names), None)


def _select_column(sample: list[Row], requested: str | None) -> str | None:
    """Return the column that holds every document, or None if the rows have columns with known names."""
    cells = {column: value for row in sample[::-1] for column, value in row.cells.items()}
    if requested:
        matches = [column for column in cells if column == requested]
        matches = matches or [column for column in cells if _normalize_name(column) == _normalize_name(requested)]
    elif {*map(_normalize_name, cells)} & {*_DOCUMENT_COLUMNS, *_PROMPT_COLUMNS} or _find_pair_columns(cells):
        return None
    else:
        matches = _list_content_columns(cells)
    # A sentence in place of a name is the first row of a table without a header.
    if len(matches) != 1 or (not requested and len(matches[0].split()) > _MAX_COLUMN_NAME_WORDS):
        raise _create_column_error(sample[0].location, cells)
    return matches[0]


def _parse_cell(row: Row, column: str, value: Any, cells: dict[str, Any]) -> str | Conversation:
    parsed = value if _normalize_name(column) in ("text", "content") else parse_serialized(value)
    if is_message_list(parsed):
        return parse_conversation(parsed, cells, row.location)
    if not isinstance(value, str) or (_normalize_name(column) in _CHAT_COLUMNS and value.lstrip().startswith("[{")):
        raise InputError(f"{row.location} has neither text nor chat messages in {column!r}.")
    return "" if parsed == [] else check_unicode(value, row.location).replace("\r\n", "\n")


def _parse_pair(row: Row, cells: dict[str, Any]) -> Conversation:
    """Read TRL's prompt and completion, each text or messages, or Alpaca's instruction, input and output."""
    prompt, extra_input, answer = groups = [
        [name for name in names if not _is_empty(cells.get(name))]
        for names in (_PROMPT_COLUMNS, _INPUT_COLUMNS, _ANSWER_COLUMNS)
    ]
    other_columns = {*_list_content_columns(cells)} - {*_PROMPT_COLUMNS, *_INPUT_COLUMNS, *_ANSWER_COLUMNS}
    has_unknown_answer = not answer and {"chosen", "answer", "reply", "target", "solution"} & other_columns
    if max(map(len, groups)) > 1 or has_unknown_answer or not prompt:
        raise _create_column_error(row.location, row.cells)
    messages, texts = [], []
    for role, names in (("user", prompt + extra_input), ("assistant", answer)):
        values = [cells[name] for name in names]
        if len(values) == 1 and is_message_list(parsed := parse_serialized(values[0])):
            messages += parsed
        elif not all(isinstance(value, str) for value in values):
            raise InputError(f"{row.location} has neither text nor chat messages in {' or '.join(map(repr, names))}.")
        elif values:
            texts.append("\n".join(values).replace("\r\n", "\n"))
            messages.append({"role": role, "content": texts[-1]})
    plain_text = ("" if prompt == ["prompt"] else "\n\n").join(texts) if len(texts) == len(messages) else None
    return parse_conversation(messages, cells, row.location, plain_text)


def _parse_row(row: Row, column: str | None, expected_columns: set[str]) -> str | Conversation | None:
    cells = {_normalize_name(name): value for name, value in row.cells.items()}
    pair = _find_pair_columns(cells) if column is None else None
    if pair and not _is_empty(cells[pair[0]]):
        return _parse_pair(row, {"instruction": cells[pair[0]], "output": cells[pair[1]]})
    if column is not None:
        present = {column: row.cells[column]} if column in row.cells else {}
    else:
        present = {name: value for name, value in row.cells.items() if _normalize_name(name) in _DOCUMENT_COLUMNS}
    if len(filled := [name for name, value in present.items() if not _is_empty(value)]) > 1:
        raise _create_column_error(row.location, row.cells)
    if filled:
        return _parse_cell(row, filled[0], present[filled[0]], cells)
    if (
        column is None
        and not pair
        and not all(_is_empty(cells.get(name)) for name in (*_PROMPT_COLUMNS, *_ANSWER_COLUMNS))
    ):
        return _parse_pair(row, cells)
    unexpected = [name for name in _list_content_columns(row.cells) if row.cells[name] and name not in expected_columns]
    if unexpected and not present:
        raise InputError(f"{row.location} lacks the text column of the other rows, and has {unexpected[0]!r}.")
    return "" if "" in present.values() else None


def iterate_row_documents(
    rows: Iterator[Row], requested_column: str | None, report_skipped: Callable[[str], None]
) -> Iterator[str | Conversation]:
    """A row whose text is null or absent is skipped, and its location is passed to `report_skipped`."""
    if not (sample := list(islice(rows, _SAMPLE_ROWS))):
        return
    column = _select_column(sample, requested_column)
    expected_columns = set.intersection(*({*row.cells} for row in sample))
    for row in chain(sample, rows):
        if (document := _parse_row(row, column, expected_columns)) is None:
            report_skipped(row.location)
        else:
            yield document
