"""Conversations in each common form, and the tokens that the assistant writes."""

import csv
import json
import random
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from helpers.text import CHAT_TEMPLATE, build_tokenizer
from mqa_core import InputError
from mqa_core.data.chat_encoding import encode_conversation
from mqa_core.data.chat_requests import generate_requests
from mqa_core.data.conversations import Conversation
from mqa_core.data.corpus import resolve_corpus
from mqa_core.data.generation import _draw_prompts
from mqa_core.data.text_tasks import iterate_text_tasks
from mqa_core.data.tokenization import inspect_conversations, iterate_packed_tokens

USER, ASSISTANT = {"role": "user", "content": "a cat\nruns"}, {"role": "assistant", "content": "a dog"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
TOOL_MESSAGES = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "3"}]
OPENAI_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def write_rows(rows, name="rows.jsonl"):
    if name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            cells = [[value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows]
            csv.writer(file).writerows([rows[0], *cells])
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        Path(name).write_text(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return resolve_corpus(name)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER | {"name": None}, ASSISTANT], "prompt": "a cat"},
        {"messages": [USER | {"content": [{"type": "text", "text": text} for text in ("a cat\n", "runs")]}, ASSISTANT]},
        {"id": "a", "conversations": [{"from": "human", "value": "a cat\nruns"}, {"from": "gpt", "value": "a dog"}]},
        {"instruction": "a cat", "input": "runs", "output": "a dog"},
        {"instruction": "a cat\nruns", "input": "", "output": "a dog"},
        {"prompt": "a cat\nruns", "completion": "a dog"},
        {"prompt": [USER], "completion": [ASSISTANT]},
    ],
)
def test_each_form_gives_the_same_messages(row, name):
    assert [item.messages for item in write_rows([row] * 2, name).iterate_documents()] == [[USER, ASSISTANT]] * 2


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize(
    "call",
    [{"role": "assistant", "tool_calls": [OPENAI_CALL]}, {"role": "assistant", "content": None, "tool_calls": [CALL]}],
)
def test_tool_calls_and_tools_are_kept(call, name):
    (item,) = write_rows([{"messages": [USER, call, TOOL_MESSAGES[2]], "tools": TOOLS}], name).iterate_documents()
    assert (item.messages, item.tools) == (TOOL_MESSAGES, TOOLS)


def test_sharegpt_tool_calls_and_system_column():
    turns = {"human": USER["content"], "function_call": json.dumps(CALL["function"]), "observation": "3"}
    row = {"conversations": [{"from": role, "value": text} for role, text in turns.items()], "system": "be brief"}
    (item,) = write_rows([row | {"tools": json.dumps(TOOLS)}]).iterate_documents()
    assert (item.messages, item.tools) == ([{"role": "system", "content": "be brief"}, *TOOL_MESSAGES], TOOLS)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "content is not text"),
        ({"messages": [USER, {"content": "no role"}]}, "without a role"),
        ({"messages": [{"role": "user", "text": "a cat"}]}, "'text'"),
        ({"messages": [USER | {"content": "cut \ud83d"}]}, "surrogate"),
        ({"text": "cut \ud83d"}, "surrogate"),
        ({"text": 7}, "neither text nor chat"),
        ({"body": "another column"}, "'body'"),
        ({"prompt": "a cat", "chosen": "a dog", "rejected": "a bird"}, "--text-column"),
        ({"text": "a cat", "messages": [USER]}, "--text-column"),
    ],
)
def test_an_unreadable_row_is_named(row, message):
    with pytest.raises(InputError, match=rf"Line 121 of rows\.jsonl.*{message}"):
        list(write_rows([{"text": "one"}] * 120 + [row]).iterate_documents())


def test_rows_may_change_form_and_a_skipped_row_is_reported_once(capsys):
    corpus = write_rows([{"text": "one"}] * 100 + [{"text": None}] * 2 + [{"messages": [USER]}] * 20)
    assert [len(list(corpus.iterate_documents())) for _ in range(2)] == [120, 120]
    assert capsys.readouterr().err.count("Line 101 of rows.jsonl has no text") == 1


def test_without_a_template_a_pair_is_plain_text_and_messages_are_refused():
    tokenizer = build_tokenizer(chat_template=None)
    corpus = write_rows([{"prompt": "a cat", "completion": " runs"}, {"instruction": "the dog", "output": "sleeps"}])
    assert tokenizer.decode(list(iterate_packed_tokens(corpus, tokenizer))) == "a cat runs</s>the dog\n\nsleeps</s>"
    with pytest.raises(InputError, match=r"Line 1 of rows\.jsonl.*no chat template"):
        list(iterate_packed_tokens(write_rows([{"messages": [USER]}]), tokenizer))


def test_dropped_tool_calls_are_counted(capsys):
    corpus = write_rows([{"messages": TOOL_MESSAGES}] * 3 + [{"messages": [USER]}])
    template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}")
    assert inspect_conversations(corpus, build_tokenizer(chat_template=template)) and not capsys.readouterr().err
    inspect_conversations(corpus, build_tokenizer())
    assert "drops 3 tool calls" in capsys.readouterr().err


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("marks_last_turn", [False, True])
def test_the_mask_covers_each_answer_and_its_end_of_turn(bos, marks_last_turn):
    template = (
        CHAT_TEMPLATE.replace("{{ m.role }}", "{{ '*' if loop.last }}{{ m.role }}")
        if marks_last_turn
        else CHAT_TEMPLATE
    )
    tokenizer = build_tokenizer(bos=bos, chat_template=template)
    messages = [USER | {"content": "a dog or the bird"}, ASSISTANT, USER, ASSISTANT | {"content": "the bird"}]
    ids, mask = encode_conversation(tokenizer, Conversation(messages))
    assert (
        tokenizer.decode([token for token, is_set in zip(ids, mask, strict=True) if is_set])
        == " a dog</s> the bird</s>"
    )
    assert mask.index(True) > len(tokenizer.encode("user: a dog or the bird</s>assistant"))


def test_a_chat_teacher_gets_hundreds_of_requests_and_some_have_a_long_context():
    tokenizer = build_tokenizer()
    texts = {tokenizer.decode(ids) for ids in _draw_prompts(tokenizer, 1000, 1000, random.Random(0))}
    requests = [text for text in texts if text.startswith("user:")]
    assert len(requests) > 450 and sum(len(text) > 250 for text in requests) > 30
    held_out = (Path(__file__).parents[2] / "benchmarks/chat_prompts.txt").read_text().splitlines()
    assert not {*held_out} & {*generate_requests(1000, random.Random(0))}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
@pytest.mark.parametrize("columns", [("source", "target"), ("Inputs", "Targets"), ("src", "tgt"), ("input", "output")])
def test_a_source_and_a_target_are_a_pair(columns, name):
    (pair,) = write_rows([{"id": "7", columns[1]: "a dog", columns[0]: "a cat\nruns"}], name).iterate_documents()
    assert pair.messages == [USER, ASSISTANT]


@pytest.mark.parametrize(
    "row", [{"text": "a cat", "source": "web", "target": "adults"}, {"input": "a cat", "target": 1}]
)
def test_metadata_and_labels_are_not_a_pair(row):
    assert list(write_rows([row]).iterate_documents()) == [("a cat",)]


@pytest.mark.parametrize("seed", range(20))
def test_tasks_cover_the_text_in_order(seed, monkeypatch):
    rng = random.Random(seed)
    text = "".join(rng.choices(["cat", "a", " ", " ", ". ", "\n", "{}", "?", "猫" * 30, "。", "x" * 500], k=400))
    monkeypatch.setattr("mqa_core.data.text_tasks._TEMPLATES", ["{}"])
    sources = [task.messages[0]["content"] for task in iterate_text_tasks([text], ["T: "], rng)]
    remaining, has_gap = "".join(text.split()), False
    for source in sources:
        assert re.findall(r"<extra_id_(\d+)>", source) == list(map(str, range(source.count("<extra_id_"))))
        for index, part in enumerate(re.split(r"<extra_id_\d+>", "".join(source.removeprefix("T: ").split()))):
            has_gap |= index > 0
            assert part in remaining if has_gap else remaining.startswith(part)
            remaining = remaining.removeprefix(part) if not has_gap else remaining[remaining.index(part) + len(part) :]
    assert has_gap and any(source.startswith("T: ") for source in sources)
