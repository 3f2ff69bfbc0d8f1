"""Retrieval, quantized caches, generation, tasks and the verdict."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner

from helpers.models import LLAMA_SIZES, build_config, build_llama, build_random_model, load_model, save_model
from helpers.processes import format_flags
from helpers.text import VOCAB_SIZE, build_tokenizer, generate_documents, write_chats
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.data.chat_encoding import encode_conversation
from mqa_core.data.corpus import resolve_corpus
from mqa_core.data.repetition import is_looping
from mqa_core.data.retrieval_facts import TRAINING_TEMPLATES, VALIDATION_TEMPLATES
from mqa_core.modeling.cache_quantization import CacheFormat, QuantizingCache, round_to_blocks
from mqa_core.modeling.cpu_attention import select_attention_backend
from mqa_core.modeling.forward import compute_hidden_states
from mqa_core.modeling.responses import Response, generate_responses
from mqa_eval import evaluate, hidden_states
from mqa_eval.cli import main
from mqa_eval.evaluators import retrieval
from mqa_eval.retrieval_contexts import FACT_KINDS, build_contexts
from mqa_eval.tool_calls import has_valid_tool_call


@pytest.fixture
def options(teacher, student, text):
    return {"teacher": teacher, "student": student, "data": text, "max_tokens": 600}


@pytest.mark.parametrize(("length", "bos"), [(128, False), (1000, True), (5000, False)])
def test_each_answer_repeats_one_earlier_fact_at_its_depth(length, bos):
    tokenizer = build_tokenizer(bos=bos)
    contexts = build_contexts(tokenizer, tokenizer.encode(generate_documents(1)[0]), length, 20, seed=0)
    assert sum(len(context.depths) for context in contexts) >= 20
    for context in contexts:
        text, offsets = tokenizer.decode(context.ids), []
        for span in context.answer_spans:
            question = tokenizer.decode(context.ids[: span.stop]).rsplit("\n", 1)[1]
            assert (
                text.count(question)
                == 2
                == text.count(question.removesuffix(tokenizer.decode(context.ids[span.start : span.stop])))
            )
            offsets.append(text.index(question))
        assert len(context.ids) == length and sorted(zip(offsets, context.depths, strict=True)) == list(
            zip(sorted(offsets), sorted(context.depths), strict=True)
        )


def test_no_training_template_has_the_words_of_an_evaluation_fact():
    training = " ".join(text for pair in (*TRAINING_TEMPLATES, *VALIDATION_TEMPLATES) for text in pair).lower()
    assert not [
        word for kind in FACT_KINDS for word in kind.prefix.lower().split() if len(word) > 3 and word in training
    ]


def test_retrieval_loss_equals_stock_logits_also_in_chunks(text, monkeypatch):
    config = build_config("mistral", sliding_window=40, **LLAMA_SIZES)
    model, contexts = build_random_model(config), []
    monkeypatch.setattr(hidden_states, "_MASKED_CHUNK_TOKENS", 24)
    monkeypatch.setattr(retrieval, "build_contexts", lambda *args: contexts.extend(build_contexts(*args)) or contexts)
    (result,) = evaluate(
        teacher=save_model(model, Path("sliding")), data=text, max_tokens=300, retrieval_context=128, retrieval_facts=3
    ).retrieval
    losses = [
        float(
            torch.nn.functional.cross_entropy(
                model(torch.tensor([item.ids])).logits[0, span.start - 1 : span.stop - 1],
                torch.tensor(item.ids[span.start : span.stop]),
                reduction="sum",
            )
        )
        for item in contexts
        for span in item.answer_spans
    ]
    assert result.teacher_loss == pytest.approx(sum(losses) / len(losses), rel=1e-4) and not result.is_conclusive


@pytest.mark.parametrize(
    ("accuracies", "status", "word"), [((1, 0.75), 0, "PASS"), ((1, 0.5), 1, "FAIL"), ((0, 0), 0, "NO CONCLUSION")]
)
def test_the_verdict_opens_the_output_and_sets_the_exit_status(options, monkeypatch, accuracies, status, word):
    answers = (retrieval._Answers((torch.arange(36) < 36 * value).double(), torch.ones(36)) for value in accuracies)
    monkeypatch.setattr(retrieval, "_score_answers", lambda *_: next(answers))
    result = CliRunner().invoke(main, format_flags(min_retrieval=0.75, max_drift=9, **options))
    lines = result.stdout.splitlines()
    assert result.exit_code == status and lines[0].startswith("PASS  --max-drift 9")
    assert lines[1].startswith(f"{word}  --min-retrieval 0.75") and "saves 67% of the cache" in lines[2]


@pytest.mark.parametrize("bits", [4, 8])
def test_block_rounding_equals_ggmls_definition(bits):
    blocks = torch.randn(20, 32, generator=torch.manual_seed(0)) * torch.arange(20)[:, None]
    for block, actual in zip(blocks.tolist(), round_to_blocks(blocks.view(10, 64), bits).view(20, 32), strict=True):
        extreme = max(block, key=abs)
        scale = extreme / -8 if bits == 4 else abs(extreme) / 127
        levels = [
            0 if not scale else min(15, int(x / scale + 8.5)) - 8 if bits == 4 else round(x / scale) for x in block
        ]
        torch.testing.assert_close(actual, torch.tensor(levels) * float(torch.tensor(scale).half()))


@pytest.mark.parametrize("cache_format", [CacheFormat(4), CacheFormat(8, "fp8")])
def test_one_pass_reads_the_same_rounded_states_as_decoding(cache_format):
    model, ids = (
        build_llama(head_dim=64).double(),
        torch.randint(2, VOCAB_SIZE, (1, 12), generator=torch.manual_seed(0)),
    )
    cache = QuantizingCache(model.config, cache_format, should_store=True)
    decoded = torch.cat([compute_hidden_states(model, token, cache) for token in ids.split(1, 1)], 1)
    actual = compute_hidden_states(model, ids, QuantizingCache(model.config, cache_format, should_store=False))
    torch.testing.assert_close(actual, decoded, atol=1e-4, rtol=1e-4)
    errors = (actual - compute_hidden_states(model, ids)).norm(dim=-1) / actual.norm(dim=-1)
    assert errors.min() > 1e-3 and errors.median() < 0.5


def test_kv_bits_adds_the_teacher_and_each_student(options):
    result = evaluate(kv_bits=[4, 8], max_drift=-9, **options)
    plain, teacher_8, student_8, teacher_4, _ = result.results
    assert (
        [score.kv_bits for score in result.results] == [None, 8, 8, 4, 4] == [item.kv_bits for item in result.retrieval]
    )
    assert 0 < 20 * teacher_8.mean_kl < teacher_4.mean_kl and student_8.mean_kl == pytest.approx(
        plain.mean_kl, rel=0.02
    )
    assert teacher_4.cache_bytes_per_token == result.teacher.cache_bytes_per_token / 32 * 4.5
    assert [(item.student, item.kv_bits) for item in result.failed_verdicts] == [
        (plain.student, bits) for bits in (None, 8, 4)
    ]
    sizes = [
        convert(model=options["teacher"], dry_run=True, cache_dtype=name).source.cache_bytes
        for name in ("int4", "int8")
    ]
    assert 2 * sizes[0] == sizes[1]


@pytest.mark.parametrize("settings", [{"model_type": "llama"}, {"model_type": "mistral", "sliding_window": 8}])
def test_batched_responses_equal_stock_generation_one_by_one(settings):
    model, rng = build_random_model(build_config(**settings, **LLAMA_SIZES)), random.Random(0)
    model.generation_config.eos_token_id = list(range(1, VOCAB_SIZE, 12))
    prompts = [rng.choices(range(2, VOCAB_SIZE), k=rng.randint(1, 60)) for _ in range(12)]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    select_attention_backend(model, model.device)
    responses = generate_responses(model, build_tokenizer(), prompts, [12] * 12)
    assert [response.ids for response in responses] == expected and len({len(ids) for ids in expected}) > 3
    assert [response.has_stopped for response in responses] == [ids[-1] % 12 == 1 for ids in expected]


def test_loops_are_detected_and_varied_text_is_not():
    rng = random.Random(0)
    text = rng.choices(range(1000), k=200)
    numbered = [token for number in range(10) for token in (number, *text[:24])]
    assert all(map(is_looping, ([7] * 30, text[:100] + text[:20] * 5, numbered)))
    assert not any(map(is_looping, ([], [7] * 5, text, text + text[:20])))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<tool_call>[{"name": "add", "arguments": {"a": 1}}]</tool_call>', True),
        ('{"name": "add", "parameters": "{\\"a\\": 1}"}', True),
        ('{"name": "add", "arguments": {"a": 1}', False),
        ('{"name": "add", "arguments": {}}', False),
        ('{"name": "other", "arguments": {"a": 1}}', False),
    ],
)
def test_tool_calls_must_parse_and_match_a_tool(text, expected):
    assert has_valid_tool_call(text, [{"function": {"name": "add", "parameters": {"required": ["a"]}}}]) == expected


def test_prompts_as_lines_and_as_chats_give_the_same_rates(options):
    chats = write_chats(Path("chats.jsonl"), 5)
    Path("lines.txt").write_text(
        "\n".join(item.messages[0]["content"] for item in resolve_corpus(chats).iterate_documents())
    )
    (first,), (second,) = (
        evaluate(prompts=path, max_new_tokens=30, retrieval_context=0, **options).generation
        for path in (chats, "lines.txt")
    )
    assert first == second and first.prompts == 5 and first.teacher_rates.tool_call_rate is None


def test_conversations_are_scored_apart_and_on_assistant_tokens(options):
    chats, tokenizer, drifts = write_chats(Path("chats.jsonl"), 6), build_tokenizer(), []
    models = [load_model(options[name]) for name in ("teacher", "student")]
    for conversation in resolve_corpus(chats).iterate_documents():
        ids, mask = map(torch.tensor, encode_conversation(tokenizer, conversation))
        teacher_loss, student_loss = (
            torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            for model in models
        )
        drifts += (student_loss - teacher_loss)[mask[1:]].tolist()
    (score,) = evaluate(**options | {"data": chats}).results
    assert (score.windows, score.assistant_tokens) == (6, len(drifts))
    assert score.assistant_drift == pytest.approx(sum(drifts) / len(drifts), abs=1e-4)


def test_a_local_task_is_scored_with_paired_intervals(options, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [
        {"query": text[:30], "choices": ["a cat", "a dog"], "gold": index % 2}
        for index, text in enumerate(generate_documents(30))
    ]
    Path("task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "pets",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "task.jsonl"}},
        "test_split": "test",
    }
    task |= {
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    Path("task.yaml").write_text(
        yaml.safe_dump(task | {"metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]})
    )
    same, other = evaluate(task="task.yaml", **options | {"student": [options["teacher"], options["student"]]}).tasks
    model, encode = load_model(options["student"]), build_tokenizer().encode

    def score_choice(query, choice):
        ids, start = torch.tensor(encode(f"{query} {choice}")), len(encode(query.rstrip()))
        return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum()

    correct = [
        (score_choice(row["query"], "a dog") > score_choice(row["query"], "a cat")) == row["gold"] for row in rows
    ]
    assert other.student_score == pytest.approx(int(sum(correct)) / 30) and same.difference_interval == (0, 0)
    assert other.difference_interval[0] < other.student_score - other.teacher_score < other.difference_interval[1]


def test_the_card_gets_one_section_without_paths_or_markup_and_stays_replaceable(options, tmp_path):
    student = shutil.copytree(options["student"], tmp_path / "copy")
    original, data = (student / "README.md").read_text(), shutil.copy(options["data"], tmp_path / "<b>|[x](y).jsonl")
    for seed in (1, 2):
        result = evaluate(update_card=True, seed=seed, **options | {"student": student, "data": data})
    card = (student / "README.md").read_text()
    assert card.startswith(original) and card.count("Measured with") == 1 and f"{result.results[0].drift:+.3f}" in card
    assert "seed 2" in card and str(tmp_path.parent) not in card and r"\<b\>\|\[x\](y)" in card
    convert(model=options["teacher"], kv_heads=2, method="mean", output=student, overwrite=True)
    assert [path.read_text() for path in student.glob("README*")] == [original]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"retrieval_context": 129}, "beyond the models' 128-token context"),
        ({"retrieval_context": 8}, "too short for a fact"),
        ({"retrieval_context": 0, "min_retrieval": 0.5}, "--min-retrieval needs"),
        ({"kv_bits": 5}, "--kv-bits"),
        ({"kv_bits": 4, "kv_format": "fp8"}, "needs --kv-bits 8"),
        ({"student": None, "update_card": True}, "Give --student"),
    ],
)
def test_wrong_options_are_named(options, changes, message):
    with pytest.raises(InputError, match=message):
        evaluate(**options | changes)


def test_a_row_with_tools_is_asked_for_its_first_call(options, monkeypatch):
    call = {"name": "add", "arguments": {}}
    messages = [
        {"role": "user", "content": "a cat"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    rows = [{"messages": messages, "tools": [{"name": name}]} for name in ("add", "other")] + [{"prompt": "a cat"}]
    Path("tools.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = build_tokenizer()

    def answer_with_call(model, _, prompts, limits, title):
        assert set(map(tokenizer.decode, prompts)) == {"user: a cat</s>assistant:"}
        return [Response(tokenizer.encode(json.dumps(call)), index > 0) for index in range(3)]

    monkeypatch.setattr("mqa_eval.evaluators.generations.generate_responses", answer_with_call)
    rates = evaluate(prompts="tools.jsonl", retrieval_context=0, **options).generation[0].student_rates
    assert (rates.tool_call_rate, rates.stop_rate, rates.loop_rate) == (0.5, 2 / 3, 0)
