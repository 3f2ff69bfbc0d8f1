import json
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from click.testing import CliRunner

from helpers.models import (
    LLAMA_SIZES,
    build_config,
    build_llama,
    build_random_model,
    edit_config,
    have_same_weights,
    load_model,
    load_tensors,
    save_model,
)
from helpers.processes import format_flags
from helpers.text import VOCAB_SIZE, build_hf_tokenizer, build_tokenizer, generate_documents, write_documents
from mqa_convert import convert
from mqa_core import InputError, RunError
from mqa_core.data.corpus import resolve_corpus
from mqa_core.data.tokenization import iterate_packed_tokens
from mqa_core.data.windows import split_windows
from mqa_core.scores import RetrievalScore, ValidationScores
from mqa_core.training.distillation_loss import IGNORE_INDEX
from mqa_distill import distill, memory, train_step
from mqa_distill.cli import main
from mqa_distill.loaders.base import DataLoaderState, TrainingBatch
from mqa_distill.loaders.text import TextLoader
from mqa_distill.options import DistillOptions
from mqa_distill.retrieval_mixing import RetrievalMixer
from mqa_distill.train_step import TrainStep
from mqa_distill.validation import Validator
from mqa_eval import evaluate


@pytest.fixture
def run_distill(teacher, student, text):
    defaults = {"teacher": teacher, "student": student, "data": text, "steps": 8, "seq_len": 32, "dtype": "float32"}
    return lambda **options: distill(**defaults | options)


def find_changed_modules(before, after):
    old, new = load_tensors(before), load_tensors(after)
    assert old.keys() == new.keys() and all(old[name].dtype == new[name].dtype for name in old)
    return {name.split(".")[-2] for name in old if not torch.equal(old[name], new[name])}


def test_command_converts_first_trains_on_samples_and_reports(teacher):
    result = CliRunner().invoke(main, format_flags(teacher=teacher, steps=40, seq_len=32, batch_size=4, json=True))
    report = json.loads(result.stdout)
    assert (report["tokens"], report["output"]) == (40 * 4 * 32, "tiny-kv1-distilled")
    assert report["tokens_per_second"] > 0 and report["kl_after"] < report["kl_before"] and "sampled" in report["text"]
    assert load_model("tiny-kv1-distilled").config.num_key_value_heads == 1
    rows = [json.loads(line) for line in Path("tiny-kv1-distilled/mqa_metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(41))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("options", "modules"),
    [
        ({"train": "attention"}, {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ({"train": "query"}, {"q_proj"}),
        ({"train": "lora"}, {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ({"train": "lora", "lora_target": "query"}, {"q_proj"}),
    ],
)
def test_only_selected_weights_change_and_kl_decreases(run_distill, teacher, student, text, options, modules, dtype):
    output = run_distill(steps=20, batch_size=4, learning_rate=1e-3, dtype=dtype, **options).output
    assert find_changed_modules(student, output) == modules
    before, after = evaluate(teacher=teacher, student=[student, output], data=text, max_tokens=2000).results
    assert after.mean_kl < before.mean_kl


def test_default_lora_rate_reduces_kl_almost_as_much_as_full_attention_training(run_distill):
    results = [run_distill(steps=40, batch_size=4, train=train, output=train) for train in ("lora", "attention")]
    adapters, weights = (result.kl_before - result.kl_after for result in results)
    assert adapters > 0.7 * weights > 0


@pytest.mark.parametrize("options", [{"train": "query"}, {"train": "lora", "lora_target": "query"}])
def test_query_training_does_not_change_fused_keys_and_values(run_distill, tmp_path, options):
    teacher = save_model(build_random_model(build_config("phi3", **LLAMA_SIZES)), tmp_path / "phi3")
    student = convert(model=teacher, kv_heads=2, method="mean").output
    output = run_distill(
        teacher=teacher, student=student, dtype="bfloat16", batch_size=4, learning_rate=1e-3, **options
    ).output
    old, new = (load_tensors(directory)["model.layers.0.self_attn.qkv_proj.weight"] for directory in (student, output))
    assert torch.equal(old[48:], new[48:]) and not torch.equal(old[:48], new[:48])


def test_weights_with_higher_validation_kl_are_not_written(run_distill, student):
    result = run_distill(learning_rate=3.0)
    assert result.best_step == 0 and result.drift_after == result.drift_before
    assert have_same_weights(student, result.output)


def test_recomputing_activations_gives_the_same_weights(run_distill, monkeypatch, capsys):
    run_distill(output="kept")
    monkeypatch.setattr(memory, "get_free_memory", lambda _: 0)
    assert run_distill(output="recomputed").best_step and "recomputed" in capsys.readouterr().err
    assert have_same_weights("kept", "recomputed")


def test_dropout_stays_off(run_distill, source):
    with_dropout = convert(model=source, kv_heads=2, method="mean").output
    edit_config(with_dropout, attention_dropout=0.5)
    assert have_same_weights(run_distill(student=with_dropout, output="a").output, run_distill(output="b").output)


def test_batch_equals_accumulation_with_unequal_lengths(teacher, student):
    windows = torch.randint(2, VOCAB_SIZE, (4, 33), generator=torch.Generator().manual_seed(0))
    lengths = (33, 5, 20, 2)
    for row, length in enumerate(lengths):
        windows[row, length:] = IGNORE_INDEX
    outcomes = []
    for batch in (4, 1):
        options = DistillOptions(teacher=teacher, steps=1, batch_size=batch, seq_len=32)
        step = TrainStep(
            Accelerator(device_placement=False), load_model(teacher), load_model(student).requires_grad_(), options
        )
        outcomes.append(step.run(TrainingBatch.from_windows(windows), 1e-3))
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-5)
    expected, actual = (
        torch.cat([model(windows[None, row, : n - 1]).logits[0] for row, n in enumerate(lengths)]).log_softmax(-1)
        for model in (load_model(teacher), load_model(student))
    )
    assert outcomes[0][0] == pytest.approx(float((expected.exp() * (expected - actual)).sum(-1).mean()), rel=1e-4)


def test_accumulation_sees_the_same_text_as_a_batch(run_distill):
    batched, summed = run_distill(batch_size=4, output="a"), run_distill(batch_size=1, grad_accum=4, output="b")
    assert batched.best_step and batched.kl_after == pytest.approx(summed.kl_after, rel=1e-4)


def test_packed_windows_have_no_padding_and_keep_eos_as_a_target(text):
    tokenizer = build_hf_tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    loader = TextLoader(resolve_corpus(text), build_tokenizer(), 64, 0)
    loader.load_state(DataLoaderState())
    targets = loader.get_next_batch(32).windows[:, 1:]
    packed = list(iterate_packed_tokens(resolve_corpus(text), build_tokenizer()))
    slices = set(map(tuple, split_windows(packed, 63, stride=1)))
    assert all(tuple(row[1:]) in slices for row in targets.tolist()) and (targets == tokenizer.eos_token_id).any()


def test_short_data_repeats_and_reports_epochs(run_distill, tmp_path, capsys):
    result = run_distill(data=write_documents(tmp_path / "few.jsonl", generate_documents(20)), steps=20, batch_size=4)
    assert result.passes_over_text > 2 and "Starting epoch 2" in capsys.readouterr().err


def test_a_padded_vocabulary_works_and_another_tokenizer_does_not(run_distill, teacher, source):
    padded = load_model(teacher)
    padded.resize_token_embeddings(VOCAB_SIZE + 64)
    padded.save_pretrained(source)
    assert run_distill(teacher=source, output="a").kl_after == pytest.approx(run_distill(output="b").kl_after, rel=1e-4)
    build_hf_tokenizer(size=300).save_pretrained(source)
    with pytest.raises(InputError, match="another tokenizer"):
        run_distill(teacher=source)


def test_a_non_finite_loss_never_reaches_the_weights(run_distill, monkeypatch):
    real, calls = train_step.compute_distillation_loss, iter(range(100))
    monkeypatch.setattr(
        train_step, "compute_distillation_loss", lambda *a: real(*a) * (torch.nan if next(calls) == 3 else 1)
    )
    result = run_distill()
    assert (result.skipped_steps, result.best_step) == (1, 8)
    assert all(tensor.isfinite().all() for tensor in load_tensors(result.output).values())
    monkeypatch.setattr(train_step, "compute_distillation_loss", lambda *a: real(*a) * torch.nan)
    with pytest.raises(RunError, match="--learning-rate"):
        run_distill(output="never")
    assert not Path("never").exists()


def test_running_out_of_memory_names_the_option(run_distill, monkeypatch):
    monkeypatch.setattr(train_step, "compute_distillation_loss", lambda *_: torch.empty(2**50))
    with pytest.raises(RunError, match=r"Out of memory.*--batch-size"):
        run_distill()


def test_metrics_reach_a_tracker(run_distill):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_distill(log_with="tensorboard", output="out")
    assert len(EventAccumulator("out-logs/mqa-distill").Reload().Scalars("loss")) == 8
    with pytest.raises(InputError, match="not installed"):
        run_distill(log_with="nothing")


def test_default_student_must_come_from_the_teachers_weights(tmp_path, text):
    model, options = build_llama(), {"data": text, "steps": 1, "seq_len": 32}
    convert(model=save_model(model, tmp_path / "runA/final"), kv_heads=1, method="mean")
    model.model.layers[1].self_attn.k_proj.weight[5, 5] += 1e-3
    with pytest.raises(InputError, match=r"final-kv1 was not converted from .*runB/final"):
        distill(teacher=save_model(model, tmp_path / "runB/final"), **options)
    Path("runA").rename("moved")
    assert distill(teacher="moved/final", **options).student == "final-kv1"


def test_retrieval_windows_depend_on_their_index_alone():
    windows = torch.randint(2, VOCAB_SIZE, (20, 129), generator=torch.manual_seed(0))
    mixer = RetrievalMixer(build_tokenizer(), 0.25, 1000, seed=0)
    batch = mixer.mix_windows(TrainingBatch.from_windows(windows), 0)
    assert (batch.windows != windows).any(1).nonzero().flatten().tolist() == [3, 7, 11, 15, 19]
    assert (batch.token_weights > 1).any(1).sum() == 5 and 128 < batch.position_ids.max() < 1000
    torch.testing.assert_close(
        tuple(mixer.mix_windows(TrainingBatch.from_windows(windows[6:]), 6)), tuple(tensor[6:] for tensor in batch)
    )


def test_weights_that_trade_retrieval_for_drift_are_not_kept(run_distill, monkeypatch):
    scores = [(1.0, 1.0), (0.8, 0.9), (0.5, 2.0)]  # The text's KL and the answers' KL at steps 0, 4 and 8.
    results = (
        ValidationScores(kl, kl, RetrievalScore(128, 10, 1, 1, 1, 1, answer_kl, 0.1)) for kl, answer_kl in scores
    )
    monkeypatch.setattr(Validator, "compute_scores", lambda _: next(results))
    result = run_distill(eval_every=4)
    assert (result.best_step, result.kl_after, result.retrieval_after.kl) == (4, 0.8, 0.9)
