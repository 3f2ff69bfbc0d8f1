"""Read one data file, or a hub data set, as a stream of text or of rows."""

import csv
import importlib
import io
import json
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from mqa_core.checkpoint.hub import limit_hub_timeout
from mqa_core.data.conversations import SURROGATE, is_message_list
from mqa_core.errors import InputError, summarize_error
from mqa_core.reporting import is_quiet

FILE_FORMATS = {
    ".txt": "text",
    ".md": "text",
    ".raw": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSION_MODULES = {".gz": "gzip", ".zst": "compression.zstd", ".bz2": "bz2", ".xz": "lzma"}
MAX_ROW_CHARACTERS = 2**26
MAX_JSON_CHARACTERS = 2**30
_CHUNK_CHARACTERS = 2**16
_ARROW_BATCH_ROWS = 256
# An array, or an object that is laid out over several lines.
_ONE_JSON_VALUE = re.compile(r"\s*(\[|\{ *\n)")
_CSV_LIMIT_LOCK = threading.Lock()
_NON_SPACE = re.compile(r"\S")


class Row(NamedTuple):
    location: str  # Such as "Line 3 of data.csv", for messages.
    cells: dict[str, Any]


def get_file_format(path: Path) -> str | None:
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSION_MODULES else path
    return FILE_FORMATS.get(path.suffix.lower())


@contextmanager
def explain_read_error(name: object) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each parser and the hub client raise their own types.
        raise InputError(f"Cannot read the data {name}: {summarize_error(error)}") from error


def _open_binary(path: Path) -> Any:
    return importlib.import_module(COMPRESSION_MODULES.get(path.suffix.lower(), "io")).open(path, "rb")


def _open_text(path: Path) -> IO[str]:
    """An invalid byte becomes a surrogate, so that `_check_decoded` can name its line."""
    file = _open_binary(path)
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")


def _check_decoded(text: str, path: Path, first_line_number: int) -> str:
    if match := SURROGATE.search(text):
        line_number = first_line_number + text.count("\n", 0, match.start())
        raise InputError(f"Line {line_number} of {path} is not UTF-8 text. Save the file as UTF-8.")
    return text


def iterate_text_chunks(path: Path) -> Iterator[str]:
    line_number = 1
    with explain_read_error(path), _open_text(path) as file:
        while chunk := file.read(_CHUNK_CHARACTERS):
            yield _check_decoded(chunk, path, line_number)
            line_number += chunk.count("\n")


def _iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"Line {number} of {path} is longer than {MAX_ROW_CHARACTERS:,} characters.")
            yield number, _check_decoded(line, path, number)


def load_streaming_dataset(name: str, *args: str) -> Any:
    from unittest.mock import patch

    import datasets

    with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False), limit_hub_timeout(), ExitStack() as cleanup:
        if is_quiet() and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            cleanup.callback(datasets.enable_progress_bars)
        return datasets.load_dataset(name, *args, streaming=True)


def _parse_csv_record(lines: Iterable[str], separator: str, strict: bool = True) -> list[str]:
    """Consume the lines of one record. The field size limit is process-wide, so it is restored at once."""
    with _CSV_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict))
        finally:
            csv.field_size_limit(previous_limit)


def _iterate_csv_records(
    path: Path, lines: Iterator[tuple[int, str]], separator: str
) -> Iterator[tuple[int, list[str]]]:
    consumed: list[tuple[int, str]] = []

    def iterate_record_lines() -> Iterator[str]:
        yield consumed[0][1]
        for numbered_line in lines:
            consumed.append(numbered_line)
            yield numbered_line[1]

    for first_line in lines:
        consumed[:] = [first_line]
        try:
            records = [(first_line[0], _parse_csv_record(iterate_record_lines(), separator))]
        except csv.Error as error:
            if separator != "\t":
                raise InputError(f"Line {first_line[0]} of {path} has invalid quoting: {error}.") from None
            # Most TSV writers do not quote, so these quotation marks are text.
            records = [(number, line.removesuffix("\n").split("\t")) for number, line in consumed]
        yield from records


def _iterate_csv_rows(path: Path, separators: str) -> Iterator[Row]:
    """Not through datasets, which turns cells into numbers and drops the ends of rows that are too long."""
    lines = _iterate_lines(path)
    first_line = next((line for line in lines if line[1].strip("\n ,;\t") and line[1][:4].lower() != "sep="), (1, "\n"))
    separator = max(separators, key=lambda candidate: len(_parse_csv_record([first_line[1]], candidate, False)))
    records = _iterate_csv_records(path, chain([first_line], lines), separator)
    header_number, header = next(records)
    title_advice = f"If line {header_number}, {first_line[1].strip()[:40]!r}, is a title, delete it."
    if duplicate := next((name for name in header if name and header.count(name) > 1), None):
        raise InputError(f"Line {header_number} of {path} names the column {duplicate!r} twice.")
    unnamed_indices = [index for index, name in enumerate(header) if index and not name]  # pandas' index comes first.
    for number, cells in records:
        if any(cells[len(header) :]) or any(cells[index] for index in unnamed_indices if index < len(cells)):
            raise InputError(f"Line {number} of {path} has more cells than its header. Quote the text. {title_advice}")
        if len(cells) == 1 and cells[0].lower() in ("text", "messages") and number <= header_number + 3:
            raise InputError(f"Line {number} of {path} looks like a header. {title_advice}")
        if cells == [""] or any(cells):
            yield Row(f"Line {number} of {path}", dict(zip(header, cells, strict=False)))


def _create_json_row(location: str, value: Any) -> Row:
    return Row(
        location, value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}
    )


def _iterate_json_lines(path: Path) -> Iterator[Row]:
    """Not through datasets, which reads a line of any length and gives every row the same types."""
    for number, line in _iterate_lines(path):
        if line.strip():
            try:
                value = json.loads(line)
            except ValueError as error:
                raise InputError(f"Line {number} of {path} is not JSON: {error}.") from None
            yield _create_json_row(f"Line {number} of {path}", value)


def _split_json_value(value: Any) -> list[Any]:
    """Return the rows of an array, of an object that wraps an array of rows, or of an object of columns."""
    if isinstance(value, list) and not is_message_list(value):
        return value
    if not isinstance(value, dict) or any(map(is_message_list, value.values())):
        return [value]
    arrays = [item for item in value.values() if isinstance(item, list)]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], dict):
        return arrays[0]
    if arrays and len(arrays) == len(value):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*arrays, strict=True)]
    return [value]


def _iterate_json_values(path: Path) -> Iterator[Any]:
    chunks = iterate_text_chunks(path)  # Counted as read, since a small compressed file can hold any amount.
    text, offset = "".join(islice(chunks, MAX_JSON_CHARACTERS // _CHUNK_CHARACTERS)), 0
    if next(chunks, None):
        raise InputError(f"{path} is one JSON value above {MAX_JSON_CHARACTERS:,} characters. Use JSON Lines.")
    while match := _NON_SPACE.search(text, offset):
        value, offset = json.JSONDecoder().raw_decode(text, match.start())
        yield from _split_json_value(value)


def _remove_nulls(value: Any) -> Any:
    """Arrow gives each nested object the keys of all the others, with null values."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_remove_nulls, value)) if isinstance(value, list) else value


def number_arrow_rows(name: object, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, cells in enumerate(rows, 1):
        yield Row(f"Row {number} of {name}", {column: _remove_nulls(value) for column, value in cells.items()})


def _iterate_arrow_cells(path: Path, file_format: str) -> Iterator[dict[str, Any]]:
    from pyarrow import ipc, parquet

    with _open_binary(path) as file:
        if file_format == "parquet":
            batches = parquet.ParquetFile(file).iter_batches(_ARROW_BATCH_ROWS)
        elif file.peek(6).startswith(b"ARROW1"):
            batches = map((reader := ipc.open_file(file)).get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            yield from batch.to_pylist()


def iterate_rows(path: Path, file_format: str) -> Iterator[Row]:
    if file_format in ("csv", "tsv"):
        return _iterate_csv_rows(path, ",;\t|" if file_format == "csv" else "\t,;")
    if file_format != "json":
        return number_arrow_rows(path, _iterate_arrow_cells(path, file_format))
    if not _ONE_JSON_VALUE.match(next(iterate_text_chunks(path), "")):
        return _iterate_json_lines(path)
    values = enumerate(_iterate_json_values(path), 1)
    return (_create_json_row(f"Row {number} of {path}", value) for number, value in values)
