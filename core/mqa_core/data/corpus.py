"""Stream documents from files, directories, globs and hub data sets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mqa_core.config.options import Location, Options
from mqa_core.data.conversations import Conversation
from mqa_core.data.discovery import (
    check_single_configuration,
    find_candidate_files,
    group_by_split,
    remove_repository_files,
)
from mqa_core.data.readers import (
    Row,
    explain_read_error,
    get_file_format,
    iterate_rows,
    iterate_text_chunks,
    load_streaming_dataset,
    number_arrow_rows,
)
from mqa_core.data.rows import iterate_row_documents
from mqa_core.data.splits import select_split
from mqa_core.errors import InputError
from mqa_core.reporting import logger
from mqa_core.storage.hashing import hash_file_samples

# Text is a stream of chunks, since a text file is one document of any size.
Document = Iterable[str] | Conversation

SHORT_NAMES = {"wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1"}


def format_hub_text_id(name: str, split: str | None) -> str:
    return f"{SHORT_NAMES.get(name, name)}[{split}]"


@dataclass(frozen=True)
class Corpus:
    """Text that can be read any number of times. With no `candidate_files`, it is a hub data set."""

    name: str
    candidate_files: tuple[Path, ...]  # Of all splits.
    column: str | None
    requested_split: str | None
    for_evaluation: bool
    # Training state before format version 3 counts its position in all the candidate files, packed as text.
    reads_all_candidates: bool = False
    _skipped_locations: set[str] = field(default_factory=set, compare=False)

    @property
    def is_local(self) -> bool:
        return bool(self.candidate_files)

    @property
    def public_name(self) -> str:
        """A name without the user's parent directories."""
        return (Path(self.name).name.strip(".") or "data") if self.is_local else self.name

    @cached_property
    def content_hash(self) -> str:
        return hash_file_samples(self.candidate_files)

    @cached_property
    def text_ids(self) -> set[str]:
        """Identifies each file by content, or the hub data set by name and split."""
        return {hash_file_samples([path]) for path in self.files} or {format_hub_text_id(self.name, self.split)}

    @cached_property
    def splits(self) -> dict[str, Any]:
        """The files of each local split, or the stream of each split on the hub."""
        if not self.is_local:
            with explain_read_error(self.name):
                return {
                    str(name): rows
                    for name, rows in load_streaming_dataset(
                        *SHORT_NAMES.get(self.name, self.name).split(":", 1)
                    ).items()
                }
        if self.reads_all_candidates or not (directory := Path(self.name)).is_dir():
            return {}
        files = remove_repository_files(self.name, self.candidate_files)
        check_single_configuration(directory, files)
        groups = group_by_split(directory, files, bool(self.requested_split))
        if unassigned := groups.get(None):
            logger.warning(
                f"{len(unassigned)} files of {self.name} are in no split and are not read, such as {unassigned[0]}."
            )
        return {name: paths for name, paths in groups.items() if name}

    @cached_property
    def split(self) -> str | None:
        if not self.splits:
            return None
        split = select_split(self.name, list(self.splits), self.requested_split, self.for_evaluation)
        logger.info(f"Reading the {split} split of {self.name}.")
        return split

    @cached_property
    def files(self) -> tuple[Path, ...]:
        if self.reads_all_candidates or not self.is_local:
            return self.candidate_files
        return (
            tuple(self.splits[self.split]) if self.split else remove_repository_files(self.name, self.candidate_files)
        )

    def _report_skipped(self, location: str) -> None:
        if not self._skipped_locations:
            self._skipped_locations.add(location)
            logger.warning(f"{location} has no text. It is skipped, as are later such rows.")

    def _iterate_row_documents(self, rows: Iterator[Row]) -> Iterator[Document]:
        for document in iterate_row_documents(rows, self.column, self._report_skipped):
            if isinstance(document, Conversation):
                yield document
            # Published WikiText perplexities count blank rows.
            elif self.for_evaluation or not self.is_local or document.strip():
                yield (document,)

    def iterate_documents(self) -> Iterator[Document]:
        for path in self.files:
            file_format = get_file_format(path) or "text"
            if file_format == "text":
                yield iterate_text_chunks(path)
            else:
                with explain_read_error(path):
                    yield from self._iterate_row_documents(iterate_rows(path, file_format))
        if self.split and not self.is_local:
            with explain_read_error(self.name):
                yield from self._iterate_row_documents(number_arrow_rows(self.name, self.splits[self.split]))


def resolve_corpus(
    data: Location, column: str | None = None, split: str | None = None, for_evaluation: bool = False
) -> Corpus:
    name, files = str(data), find_candidate_files(str(data))
    is_hub_id = name.count("/") == 1 and not name.startswith((".", "/")) and not get_file_format(Path(name))
    if not (files or is_hub_id or name in SHORT_NAMES):
        raise InputError(f"The data {name} does not exist.")
    return Corpus(name, files, column, split, for_evaluation)


def resolve_corpora(locations: Iterable[Location], options: Options, for_evaluation: bool) -> list[Corpus]:
    """Resolve each --data, with --text-column and --split."""
    corpora = [resolve_corpus(data, options.text_column, options.split, for_evaluation) for data in locations]
    if options.split and all(corpus.is_local and not corpus.splits for corpus in corpora):
        raise InputError("--split applies to a hub data set or a directory with splits, and --data names none.")
    return corpora


def format_text_name(name: str, split: str | None) -> str:
    return f"{name} ({split} split)" if split else name
