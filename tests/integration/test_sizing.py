"""Runs that are sized from the machine or from --minutes."""

from pathlib import Path

import pytest
import torch
import yaml

from helpers.fit import convert_with
from helpers.models import have_same_weights, load_model
from helpers.text import VOCAB_SIZE, build_tokenizer
from mqa_convert import convert
from mqa_convert.fit import pipeline, sizing
from mqa_convert.fit.calibration.builder import build_calibration_set
from mqa_convert.fit.calibration.token_stream import interleave_streams
from mqa_convert.fit.config import FitConfig, override_config
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.architectures.sizes import WeightCounts, estimate_training_disk, select_trained_scope
from mqa_core.checkpoint.source import resolve_model_source
from mqa_distill import distill, setup, train_state, train_step

LLAMA_7B_GQA = WeightCounts(total=5_933_000_000, attention=1_342_000_000, active=5_802_000_000, lm_head=131_000_000)


@pytest.fixture
def options(teacher, student, text):
    return {"teacher": teacher, "student": student, "data": text, "seq_len": 32}


def read_saved_options(directory, command):
    return yaml.safe_load(Path(directory, "mqa_recipe.yaml").read_text())[command]


def test_weight_counts_match_the_model(teacher):
    counts = WeightCounts.from_architecture(parse_architecture(resolve_model_source(teacher)))
    assert counts.total == sum(weight.numel() for weight in load_model(teacher).parameters() if weight.ndim == 2)


@pytest.mark.parametrize(("gigabytes", "expected"), [(141, "all"), (80, "attention"), (24, "lora")])
def test_the_default_scope_at_7b_fits_the_device(gigabytes, expected):
    assert select_trained_scope(6_738_000_000, LLAMA_7B_GQA, 2, gigabytes * 10**9) == expected


def test_the_disk_estimate_covers_the_peak(options, monkeypatch):
    sizes, delete = [], train_state.CheckpointManager._delete_stale_best

    def record_size(manager, step):
        files = list(Path(".out.partial/state").glob("*.safetensors"))
        # While it is replaced, the state exists twice.
        sizes.append(sum(path.stat().st_size * (1 + (path.stem == "training")) for path in files))
        delete(manager, step)

    monkeypatch.setattr(train_state.CheckpointManager, "_delete_stale_best", record_size)
    distill(steps=6, save_every=2, eval_every=2, dtype="bfloat16", output="out", **options)
    trained_bytes = 2 * load_model(options["student"]).num_parameters()
    assert max(sizes) == pytest.approx(estimate_training_disk(trained_bytes, 0), rel=0.05)


def test_distillation_minutes_are_recorded_and_survive_a_resume(options, monkeypatch):
    measure = train_step.measure_warm_seconds
    monkeypatch.setattr(train_step, "measure_warm_seconds", lambda *args, **kwargs: measure(*args, **kwargs) and 600)
    result = distill(minutes=100, output="timed", **options)
    saved = read_saved_options("timed", "distill")
    assert result.steps == saved["steps"] == 8 and "minutes" not in saved and saved["train"] == "all"
    assert have_same_weights("timed", distill(steps=8, **options).output)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mqa_distill.runner.write_checkpoint", lambda *_: 1 / 0)
        distill(minutes=100, output="resumed", **options)
    monkeypatch.setattr(train_step, "measure_warm_seconds", lambda *args, **kwargs: 1)
    monkeypatch.setattr(setup, "get_total_memory", lambda _: 0)  # A new run would now choose LoRA.
    assert have_same_weights("timed", distill(minutes=100, output="resumed", resume=True, **options).output)
    assert distill(steps=1, output="small", **options).train == "lora"


def test_fit_minutes_are_recorded_and_survive_a_resume(teacher, text, monkeypatch, capsys):
    options = {"model": teacher, "kv_heads": 2, "data": text, "minutes": 100}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sizing, "measure_warm_seconds", lambda function, *_: function() and 6.5)
        patch.setattr(pipeline, "tune_end_to_end", lambda *_: 1 / 0)
        convert(**options)
    result = convert(**options)
    assert "Resuming after layer 2" in capsys.readouterr().err
    assert result.fit.requested_tokens == read_saved_options(result.output, "convert")["tokens"] == 2048


def test_background_saves_give_the_same_result_and_report_errors(options, monkeypatch):
    options |= {"steps": 6, "save_every": 2, "eval_every": 3}
    expected, gather = distill(output="expected", **options).output, train_state.gather_tensors
    monkeypatch.setattr(train_state, "_is_copied_to_host", lambda _: True)
    monkeypatch.setattr(train_state, "gather_tensors", lambda *args: {k: v.clone() for k, v in gather(*args).items()})
    assert have_same_weights(expected, distill(output="background", **options).output)
    monkeypatch.setattr(train_state.StateDirectory, "save", lambda *args, **kwargs: Path("missing/file").touch())
    with pytest.raises(OSError, match="missing"):
        distill(output="failed", **options)


def test_many_tokens_give_larger_batches_that_still_fit_well(teacher, text):
    stream, overrides = torch.randint(2, VOCAB_SIZE, (40000,)), {"calibration.max_batch_count": 4}
    small, large = (
        build_calibration_set(stream, 8192, build_tokenizer(), 1024, override_config(FitConfig(), changes), 0)
        for changes in ({}, overrides)
    )
    assert [sum(batch.token_count for batch in item.text) for item in (small, large)] == [8192, 8192]
    assert (large.text[0].token_count, len(large.short)) == (2048, len(small.short))
    options = {"model": teacher, "kv_heads": 2, "data": text, "tokens": 4096}
    assert convert_with(overrides, output="a", **options).fit.kl < 1.1 * convert(**options).fit.kl


@pytest.mark.parametrize(("lengths", "expected"), [((9000, 9000), (9000, 3000)), ((9000, 500), (3500, 500))])
def test_streams_interleave_by_weight_unless_one_is_too_short(lengths, expected):
    stream = interleave_streams([torch.full((n,), index) for index, n in enumerate(lengths)], [0.75, 0.25], 4000, 100)
    assert stream.bincount().tolist() == pytest.approx(expected, rel=0.06)
    assert float(stream[:2000].float().mean()) == pytest.approx(expected[1] / sum(expected), abs=0.05)


def test_a_dry_run_estimates_each_step(teacher):
    small, large = (convert(model=teacher, kv_heads=2, dry_run=True, tokens=n).estimates for n in (2**12, 2**18))
    assert [item.step.split()[0] for item in small] == ["mqa-convert", "mqa-distill", "mqa-eval"] * 2
    assert large[3].seconds > 10 * small[3].seconds > 0 and large[0].disk_bytes > small[0].disk_bytes > 0


def test_the_time_estimate_grows_with_the_head_size(teacher):
    # The nominal GPU's rate is not measured, so its estimates are repeatable.
    narrow, wide = (convert(model=teacher, kv_heads=1, head_dim=size, dry_run=True).estimates[3] for size in (8, 32))
    assert wide.step == "mqa-convert" and wide.seconds > 1.3 * narrow.seconds
