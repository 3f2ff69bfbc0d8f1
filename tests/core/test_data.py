"""Files as people save them."""

import csv
import gzip
import io
import json
from itertools import islice
from pathlib import Path

import pyarrow.parquet
import pytest
from compression import zstd

from helpers.text import build_hf_tokenizer, build_tokenizer, generate_documents
from mqa_core import InputError
from mqa_core.data import readers
from mqa_core.data.corpus import resolve_corpus
from mqa_core.data.splits import select_split
from mqa_core.data.tokenization import encode_chunks, iterate_packed_tokens

TEXTS = ['A naïve café, "quoted"; with\na second line.', "NA", "007", "the last one"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_table(separator=",", header=("id", "text"), end="\n"):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator=end).writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


def format_parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"id": 9, "text": None}]), file)
    return file.getvalue()


def format_arrow(create_writer):
    file, table = io.BytesIO(), pyarrow.Table.from_pylist(ROWS)
    with create_writer(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return file.getvalue()


def read_documents(path, content, column=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ["".join(document) for document in resolve_corpus(path, column).iterate_documents()]


FILES = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf and blanks.jsonl": "\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "nulls.jsonl": '{"id": 7, "text": null}\n' + JSONL + '{"id": 8, "text": ""}\n',
    "left out.jsonl": '{"id": "only a name"}\nnull\n' + JSONL,
    "lines.json": JSONL,
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "UPPER.JSONL.GZ": gzip.compress(JSONL.replace('"text"', '"TEXT"').encode()),
    "données [1].json": json.dumps(ROWS, indent=2),
    "bom.json": "\ufeff" + json.dumps(ROWS),
    "clean.csv": format_table(),
    "excel.CSV": "\ufeff" + format_table(";", ("ID", "Text"), "\r\n") + ";\r\n\r\n",
    "hint.csv": "sep=;\r\n" + format_table(";"),
    "tabs.tsv": format_table("\t"),
    "commas.tsv": format_table(),
    "zipped.csv.gz": gzip.compress(format_table().encode()),
    "lines.ndjson": JSONL,
    "zipped.jsonl.zst": zstd.compress(JSONL.encode()),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "columns.json": json.dumps({"text": TEXTS}, indent=2),
    "body.csv": format_table(header=("id", "body")),
    "stream.arrow": format_arrow(pyarrow.ipc.new_stream),
    "file.arrow": format_arrow(pyarrow.ipc.new_file),
    "nulls.PARQUET": format_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_tables_read_like_a_clean_one(tmp_path, name):
    assert read_documents(tmp_path / name, FILES[name]) == TEXTS


@pytest.mark.parametrize("separator", [",", ";", "|"])
def test_a_single_column_keeps_its_text(tmp_path, separator):
    file = io.StringIO()
    csv.writer(file).writerows([["text"], [f"a{separator} b"], ["12"]])
    assert read_documents(tmp_path / "one.csv", file.getvalue()) == [f"a{separator} b", "12"]


def test_cells_that_all_look_like_numbers_or_dates_stay_text(tmp_path):
    assert read_documents(tmp_path / "n.csv", "text\n007\n1.50\n") == ["007", "1.50"]


def test_text_with_bom_and_crlf(tmp_path):
    assert read_documents(tmp_path / "a.TXT", "\ufeffcafé\r\n\r\nend") == ["café\n\nend"]


@pytest.mark.parametrize(("name", "content"), [("a.txt", TEXTS[0]), ("a.csv", format_table()), ("a.jsonl", JSONL)])
def test_utf16_is_read_and_a_legacy_encoding_is_refused_by_line(tmp_path, name, content):
    assert read_documents(tmp_path / name, content.encode("utf-16")) == read_documents(tmp_path / name, content)
    with pytest.raises(InputError, match=f"Line [12] of .*{name} is not UTF-8"):
        read_documents(tmp_path / name, content.encode("cp1252"))


def test_an_ambiguous_column_lists_the_choices(tmp_path):
    content = "question,answer\nwhy,because\n"
    with pytest.raises(InputError, match=r"--text-column.*question, answer"):
        read_documents(tmp_path / "qa.csv", content)
    assert read_documents(tmp_path / "qa.csv", content, "Answer") == ["because"]


def test_a_damaged_row_is_not_skipped(tmp_path):
    with pytest.raises(InputError, match=r"Line 5 of .*broken\.jsonl"):
        read_documents(tmp_path / "broken.jsonl", JSONL + '{"text": "cut of')


def test_spaces_after_separators(tmp_path):
    assert read_documents(tmp_path / "a.csv", 'id, text\n1, "one, two"\n') == ["one, two"]


def test_unquoted_separators_are_not_cut_off(tmp_path):
    with pytest.raises(InputError, match="Line 3"):
        read_documents(tmp_path / "a.csv", "text\nfine\none, two\n")


def test_a_zipped_array_is_limited_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_JSON_CHARACTERS", 2**16)
    with pytest.raises(InputError, match="one JSON value above 65,536 characters"):
        read_documents(tmp_path / "a.json.gz", gzip.compress(json.dumps(ROWS * 1000).encode()))


@pytest.mark.parametrize("before", ["", JSONL * 50])
def test_oversized_row_is_refused(tmp_path, monkeypatch, before):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"Line .* longer than 1,000 characters"):
        read_documents(tmp_path / "long.jsonl", before + json.dumps({"text": "a" * 2000}))


def test_directories_and_globs(tmp_path):
    for name in ("b.txt", "a.txt", "README.md", "c.png"):
        (tmp_path / name).write_text(name)
    for data in (tmp_path, f"{tmp_path}/*.txt"):
        assert ["".join(text) for text in resolve_corpus(data, None).iterate_documents()] == ["a.txt", "b.txt"]


@pytest.mark.parametrize("bos", [False, True])
def test_chat_goes_through_the_template(tmp_path, bos):
    messages = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "a dog"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    ids = list(iterate_packed_tokens(resolve_corpus("chat.jsonl", None), build_tokenizer(bos=bos)))
    assert build_hf_tokenizer(bos).decode(ids) == "<s>" * bos + "user: a cat</s>assistant: a dog</s>"


def test_chunked_encoding_equals_whole_encoding():
    text = "\n\n".join(generate_documents(10))
    segments = encode_chunks(build_tokenizer(), (text[start : start + 37] for start in range(0, len(text), 37)), 50)
    assert [token for segment in segments for token in segment] == build_hf_tokenizer().encode(text)


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    with (tmp_path / "huge.txt").open("w") as file:
        file.write("the cat runs. " * 20000)
        file.truncate(2**33)  # A sparse file.
    assert len(list(islice(iterate_packed_tokens(resolve_corpus("huge.txt", None), build_tokenizer()), 5000))) == 5000


@pytest.mark.parametrize(
    ("splits", "training", "evaluation"),
    [
        ("train validation test", "train", "test"),
        ("train_sft test_sft", "train_sft", "test_sft"),
        ("train valid", "train", "valid"),
        ("train train_extra dev", "train", "dev"),
        ("test validation", None, "test"),
        ("train_sft test_sft train_gen test_gen", None, None),
        ("train", "train", "train"),
        ("test", None, "test"),
        ("latest", "latest", "latest"),
        ("train extra", "train", None),
    ],
)
def test_default_split(splits, training, evaluation):
    for for_evaluation, expected in ((False, training), (True, evaluation)):
        if expected:
            assert select_split("a/b", splits.split(), None, for_evaluation) == expected
        else:
            with pytest.raises(InputError, match=f"--split. It has: {', '.join(splits.split())}"):
                select_split("a/b", splits.split(), None, for_evaluation)


@pytest.mark.parametrize(
    "content", ["My export\n\nid,text\n1,one\n", "My export,\nid,text\n1,one\n", "My export\ntext\none\n"]
)
def test_a_title_row_is_named(tmp_path, content):
    with pytest.raises(InputError, match=r"line 1, 'My export,?', is a title"):
        read_documents(tmp_path / "a.csv", content)


def test_an_unbalanced_quotation_mark_merges_no_rows(tmp_path):
    texts = ['"Stop, she said', "two", '"Yes," he said', "four"]
    assert read_documents(tmp_path / "a.tsv", "\n".join(["text", *texts])) == texts
    with pytest.raises(InputError, match=r"Line 2 of .* invalid quoting"):
        read_documents(tmp_path / "a.csv", 'text\n"one\ntwo\n')


def read_directory(name, **settings):
    return ["".join(document) for document in resolve_corpus(name, **settings).iterate_documents()]


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps({"text": text}) if name.endswith(".jsonl") else text)


@pytest.mark.parametrize("pattern", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/part.jsonl", "wiki.{}.raw"])
def test_a_repository_is_read_by_split_without_its_licence(pattern):
    write_files({f"repository/{pattern.format(split)}": split for split in ("train", "test", "validation")})
    write_files({f"repository/{name}": "no data" for name in ("LICENSE.txt", "CHANGELOG.md", "README.md")})
    assert read_directory("repository") == ["train"] and read_directory("repository", for_evaluation=True) == ["test"]
    assert read_directory("repository", split="validation") == ["validation"]


def test_one_file_name_does_not_make_a_split():
    write_files({"notes/design.md": "design", "notes/test-plan.md": "plan"})
    assert read_directory("notes") == ["design", "plan"]


def test_configurations_are_not_merged():
    write_files({f"repository/{name}/train.jsonl": name for name in ("small", "large")})
    write_files({"repository/README.md": "---\nconfigs:\n- config_name: small\n- config_name: large\n---"})
    with pytest.raises(InputError, match="configurations large, small"):
        read_directory("repository")


def test_a_saved_data_set_reads_as_the_hubs_does(monkeypatch):
    import datasets

    texts = {"train": ["one", "two"], "test": ["", " = Title = \n", "", "three\n"]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in texts.items()})
    splits.save_to_disk("saved")
    datasets.load_from_disk("saved/train").map(lambda row: row)  # Leaves a cache file beside the data.
    monkeypatch.setattr("mqa_core.data.corpus.load_streaming_dataset", lambda *_: splits)
    assert read_directory("saved") == read_directory("saved/train") == texts["train"]
    assert (
        read_directory("saved", for_evaluation=True) == read_directory("hub/name", for_evaluation=True) == texts["test"]
    )
