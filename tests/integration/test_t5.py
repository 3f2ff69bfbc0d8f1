"""T5, Flan-T5 and mT5, through all three commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from helpers.models import (
    HEAD_DIM,
    HEADS,
    INPUT_IDS,
    build_config,
    build_random_model,
    compute_distance,
    edit_config,
    load_tensors,
    save_model,
)
from helpers.text import generate_documents
from mqa_convert import convert
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.data.conversations import Conversation, create_request
from mqa_core.errors import InputError
from mqa_core.modeling import loading
from mqa_core.modeling.forward import compute_hidden_states
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.responses import generate_responses
from mqa_core.modeling.tokenizer import load_tokenizer
from mqa_distill import distill
from mqa_eval import evaluate

SIZES = {"d_model": 32, "d_kv": HEAD_DIM, "num_heads": HEADS, "d_ff": 48, "num_layers": 3, "num_decoder_layers": 2}
SIZES |= {"bos_token_id": None, "pad_token_id": 0, "decoder_start_token_id": 0}
CASES = {
    "t5": SIZES | {"task_specific_params": {"translation": {"prefix": "translate: "}}},
    "t5:flan": SIZES | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": SIZES,
}
INPUTS = {"input_ids": INPUT_IDS, "decoder_input_ids": INPUT_IDS[:, :12].flip(1)}


def save_t5(directory, case="t5", noise=0.2):
    """Heads 0, 2 and 4 are similar, and so are the others, so the fit must reorder them."""
    model = build_random_model(build_config(case.split(":")[0], **CASES[case]))
    if case != "t5":
        model.lm_head.weight = torch.nn.Parameter(0.15 * torch.randn_like(model.shared.weight), False)
    for name, weight in model.decoder.named_parameters():
        if name.endswith((".k.weight", ".v.weight")):
            rows = weight.view(HEADS, -1)
            rows.copy_(rows[torch.arange(HEADS) % 2] + noise * rows.std() * torch.randn(rows.shape))
        elif "relative_attention_bias" in name:
            weight *= 10
    return save_model(model, directory)


def load_t5(directory):
    return loading.load_model(resolve_model_source(directory), torch.device("cpu"), torch.float32)


def write_pairs(path, columns=("source", "target")):
    pairs = [(text, " ".join(text.split()[:8])) for text in generate_documents(150)]
    path.write_text("".join(json.dumps(dict(zip(columns, pair, strict=True))) + "\n" for pair in pairs))
    return path


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5") / "t5")


@pytest.fixture(scope="module")
def pooled_t5(t5):
    return convert(model=t5, kv_heads=2, method="mean", output=t5.with_name("pooled")).output


@pytest.mark.parametrize("case", CASES)
def test_fit_is_lossless_for_equal_heads_in_any_order(case, tmp_path):
    source = save_t5(tmp_path / "equal", case, noise=0)
    output = convert(model=source, kv_heads=2, data=write_pairs(tmp_path / "pairs.jsonl"), tokens=1024).output
    assert compute_distance(load_t5(output)(**INPUTS).logits, load_t5(source)(**INPUTS).logits) < 1e-3


def test_mean_averages_adjacent_heads_of_the_decoder(t5, pooled_t5):
    expected = load_t5(t5)
    for name, weight in expected.decoder.named_parameters():
        if name.endswith((".k.weight", ".v.weight")):
            weight.view(2, 3, -1).copy_(weight.view(2, 3, -1).mean(1, keepdim=True))
    inputs = INPUTS | {"attention_mask": torch.arange(24) < torch.tensor([[24], [9]])}
    for backend in ("sdpa", "eager"):
        load_t5(pooled_t5)  # Registers the class.
        actual = AutoModelForSeq2SeqLM.from_pretrained(pooled_t5, attn_implementation=backend).requires_grad_(False)
        assert compute_distance(actual(**inputs).logits, expected(**inputs).logits) < 1e-5
        for settings in ({}, {"use_cache": False}, {"num_beams": 2}, {"cache_implementation": "static"}):
            greedy = {"attention_mask": inputs["attention_mask"], "max_new_tokens": 6, "min_new_tokens": 6} | settings
            assert torch.equal(actual.generate(INPUT_IDS, **greedy), expected.generate(INPUT_IDS, **greedy))


@pytest.mark.parametrize("data_kind", ["none", "text", "pairs"])
def test_all_commands_improve_on_mean(data_kind, t5, pooled_t5, text, tmp_path):
    shared = {"data": {"none": (), "text": text, "pairs": write_pairs(tmp_path / "pairs.jsonl")}[data_kind]}
    fitted = convert(model=t5, kv_heads=2, tokens=1024, **shared)
    trained = distill(teacher=t5, student=pooled_t5, steps=6, seq_len=128, learning_rate=2e-3, **shared)
    students = [pooled_t5, fitted.output, trained.output]
    result = evaluate(teacher=t5, student=students, max_tokens=300, retrieval_facts=1, **shared)
    mean_kl, fit_kl, trained_kl = (score.mean_kl for score in result.results)
    assert fit_kl < mean_kl / 4 and trained_kl < mean_kl
    assert fitted.fit.retrieval.context == trained.retrieval_after.context == result.retrieval[0].context == 512
    assert (
        result.students[0].cache_bytes_per_token == fitted.after.cache_bytes_per_token == 2 * 2 * 2 * 2 * HEAD_DIM * 4
    )
    original = load_tensors(t5)
    for tensors in map(load_tensors, students):
        assert all(torch.equal(tensors[name], value) for name, value in original.items() if "decoder" not in name)


def test_drift_is_that_of_the_target_tokens(t5, pooled_t5, tmp_path):
    pairs = [("the cat runs under a stone", "a dog"), ("green river", "the bird sings over the river")]
    (tmp_path / "pairs.csv").write_text("input_text,target_text\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    options = {"speed": True, "speed_context": 32, "speed_batch": 2, "kv_bits": 8, "html": "report.html"}
    result = evaluate(teacher=t5, student=pooled_t5, data="pairs.csv", prompts="pairs.csv", max_new_tokens=4, **options)
    tokenizer, drift, token_count = load_tokenizer(resolve_model_source(t5)), 0, 0
    for pair in pairs:
        source, target = (torch.tensor([[*tokenizer.encode(text), 1]]) for text in pair)
        before, after = (float(load_t5(path)(source, labels=target).loss) for path in (t5, pooled_t5))
        drift, token_count = drift + (after - before) * target.numel(), token_count + target.numel()
    assert result.results[0].tokens == token_count
    assert result.results[0].drift == pytest.approx(drift / token_count, abs=1e-5)
    assert 0 < result.results[1].mean_kl < result.results[0].mean_kl and result.speed and result.generation


def test_packed_pairs_and_batched_responses_match_stock_transformers(t5):
    model, tokenizer = load_t5(t5), load_tokenizer(resolve_model_source(t5))
    pairs = [([5, 6, 7, 1], [0, 8, 9]), ([10, 1], [0, 11, 12, 13])]
    ids = torch.tensor([[*pairs[0][0], *pairs[0][1], *pairs[1][0], *pairs[1][1], 0, 0]])
    hidden = compute_hidden_states(model, ids, position_ids=torch.tensor([[*range(7), *range(8)]]), is_packed=True)
    for (source, target), start in zip(pairs, (4, 9), strict=True):
        expected = model(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits
        assert (
            compute_distance(LMHead.from_model(model).compute_logits(hidden[:, start:][:, : len(target)]), expected)
            < 1e-5
        )
    responses = generate_responses(model, tokenizer, [[*source, 0] for source, _ in pairs], [2, 6])
    for (source, _), limit, response in zip(pairs, (2, 6), responses, strict=True):
        assert response.ids == model.generate(torch.tensor([source]), max_new_tokens=limit)[0, 1:].tolist()


@pytest.mark.parametrize(("source_words", "target_words"), [(300, 3), (3, 300), (300, 300), (300, 0)])
def test_a_long_pair_keeps_a_source_and_a_target(source_words, target_words, t5):
    tokenizer, pair = load_tokenizer(resolve_model_source(t5)), create_request("<s>" + " cat" * source_words)
    if target_words:
        pair = Conversation([*pair.messages, {"role": "assistant", "content": " dog" * target_words}])
    ids = tokenizer.encode_pair(pair, 64)
    source_count = tokenizer.count_source_tokens(ids)
    assert source_count >= min(source_words, 31) and len(ids) - source_count > min(target_words, 31)
    assert len(ids) == 64 if target_words else len(ids) <= 48


def test_stock_transformers_needs_the_copied_class(pooled_t5, tmp_path):
    script = """
import sys, torch
from transformers import AutoModelForSeq2SeqLM as Auto, AutoTokenizer, T5ForConditionalGeneration
for load in (Auto.from_pretrained, T5ForConditionalGeneration.from_pretrained):
    try:
        load(sys.argv[1])
        sys.exit("A plain load succeeded.")
    except (ValueError, RuntimeError):
        pass
model = Auto.from_pretrained(sys.argv[1], trust_remote_code=True)
ids = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)("the cat", return_tensors="pt").input_ids
assert "mqa_core" not in sys.modules
model.save_pretrained("resaved")
torch.save((ids, model(ids, decoder_input_ids=ids).logits.detach()), "logits.pt")
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", script, pooled_t5], check=True, stdin=subprocess.DEVNULL, env=environment)
    ids, logits = torch.load("logits.pt")
    for directory in (pooled_t5, "resaved"):
        assert compute_distance(load_t5(directory)(ids, decoder_input_ids=ids).logits, logits) < 1e-5


def test_the_code_in_a_checkpoint_is_never_run_or_copied(pooled_t5, tmp_path):
    source = shutil.copytree(pooled_t5, tmp_path / "edited")
    (source / "modeling_mqa_t5.py").write_text("open('was-run', 'w')")
    output = convert(model=source, kv_heads=1, method="mean").output
    assert not Path("was-run").exists()
    assert (output / "modeling_mqa_t5.py").read_text() == (pooled_t5 / "modeling_mqa_t5.py").read_text()


def test_unusable_models_are_refused(t5, teacher, tmp_path):
    edit_config(source := shutil.copytree(t5, tmp_path / "encoder"), architectures=["T5EncoderModel"])
    with pytest.raises(InputError, match="T5EncoderModel does not generate"):
        convert(model=source, kv_heads=1)
    edit_config(source, model_type="umt5")
    with pytest.raises(InputError, match="other than T5"):
        evaluate(teacher=source)
    with pytest.raises(InputError, match="all or none"):
        evaluate(teacher=t5, student=teacher)


def test_bfloat16_adapters_and_time_budgets(t5, pooled_t5, text):
    shared = {"data": text, "dtype": "bfloat16", "minutes": 0.001}
    shutil.copytree(pooled_t5, "fitted")
    assert convert(model=t5, kv_heads=3, output="fitted", overwrite=True, **shared).fit.requested_tokens == 1024
    trained = distill(teacher=t5, student=pooled_t5, train="lora", lora_target="all", seq_len=64, **shared)
    assert trained.steps == 1 and load_tensors(trained.output).keys() == load_tensors(pooled_t5).keys()
