"""Tokenizers and chat templates that do not suit the model or the built-in prompts."""

import json
import shutil
from functools import partial

import pytest
from transformers import AutoTokenizer

from helpers.models import build_llama, have_same_weights
from helpers.text import VOCAB_SIZE, build_tokenizer, generate_documents, write_documents
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.data.conversations import create_request
from mqa_core.modeling.tokenizer import load_tokenizer
from mqa_distill import distill
from mqa_eval import evaluate


def run_all_commands(model, **options):
    student = convert(model=model, kv_heads=2, tokens=1024, **options).output
    trained = distill(teacher=model, student=student, steps=2, seq_len=32, **options).output
    evaluate(teacher=model, student=trained, max_tokens=100, html=f"{model.name}.html", **options)
    return trained


def test_template_that_rejects_the_builtin_prompts_counts_as_no_template(source, tmp_path):
    plain = shutil.copytree(source, tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    (source / "chat_template.jinja").write_text("{{ raise_exception('Give a schema first.') }}")
    assert have_same_weights(run_all_commands(source), run_all_commands(plain))


def test_template_gets_a_fixed_date():
    tokenizer = build_tokenizer(chat_template="{{ strftime_now('%d %b %Y %H:%M') }}")
    assert tokenizer.render_chat(create_request("a")) == "15 Jan 2025 12:00"


def test_token_beyond_the_embedding_is_an_error_only_if_it_occurs(source, text, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"pad_token": "<extra>"})
    tokenizer.save_pretrained(source)
    student = run_all_commands(source, data=text)
    data = write_documents(tmp_path / "extra.jsonl", ["a <extra> cat", *generate_documents(50)])
    for run_command in (
        partial(convert, model=source, kv_heads=1),
        partial(distill, teacher=source, student=student, steps=1),
        partial(evaluate, teacher=source),
    ):
        with pytest.raises(InputError, match=r"tokenizer of .*source.* gives '<extra>' the id 320, but vocab_size"):
            run_command(data=data)


def test_sentencepiece_only_tokenizer(tmp_path, text):
    import sentencepiece

    model = tmp_path / "m"
    build_llama(bos_token_id=1, eos_token_id=2).save_pretrained(model)
    with (model / "tokenizer.model").open("wb") as file:
        settings = {"model_type": "bpe", "vocab_size": VOCAB_SIZE, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(generate_documents(50)), model_writer=file, **settings
        )
    (model / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    expected = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model")).encode("the cat sleeps")
    assert load_tokenizer(resolve_model_source(run_all_commands(model, data=text))).encode("the cat sleeps") == expected
