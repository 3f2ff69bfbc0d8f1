import json
import re
import subprocess

import pytest
import torch
from click.testing import CliRunner

from helpers.fit import NO_END_TO_END, convert_with, create_scaling_stage, remove_stages
from helpers.models import (
    HEAD_DIM,
    HEADS,
    build_llama,
    compute_distance,
    compute_logits,
    have_same_weights,
    load_model,
    load_tensors,
    save_model,
)
from helpers.processes import build_argv, format_flags, start_process_and_wait_until
from helpers.text import generate_documents, write_documents
from mqa_convert import convert
from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig, RetrievalConfig
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.fit.execution.layer_runner import LayerGradients
from mqa_convert.fit.layerwise.fit_layer import STAGES
from mqa_convert.fit.layerwise.gradient_tuning import TuneQueryKey
from mqa_convert.fit.sensitivity import combine_gradients
from mqa_convert.fit.value_rotation import rotate_values
from mqa_core import InputError, RunError
from mqa_core.architectures.families import FAMILIES
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.source import resolve_model_source
from mqa_eval import evaluate


def reparameterize_heads(attention, origins):
    """Make head h a copy of head origins[h], up to a rotary-commuting factor on K and an invertible matrix on V."""
    factors = torch.polar(0.5 + torch.rand(HEADS, HEAD_DIM // 2, 1), 6 * torch.rand(HEADS, HEAD_DIM // 2, 1))
    matrices = torch.eye(HEAD_DIM) + 0.25 * torch.randn(HEADS, HEAD_DIM, HEAD_DIM)
    for tensor in attention.k_proj.parameters():
        pairs = torch.complex(*tensor.view(HEADS, 2, HEAD_DIM // 2, -1)[origins].unbind(1)) * factors
        tensor.copy_(torch.cat([pairs.real, pairs.imag], 1).view_as(tensor))
    for tensor in attention.v_proj.parameters():
        tensor.copy_((matrices @ tensor.view(HEADS, HEAD_DIM, -1)[origins]).view_as(tensor))


@pytest.mark.parametrize(("seed", "kv_heads", "bias"), [(0, 2, False), (1, 3, True), (2, 1, True)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heads_equal_up_to_a_change_of_basis_convert_exactly(tmp_path, text, seed, kv_heads, bias, dtype):
    model = build_llama(seed, attention_bias=bias)
    for layer in model.model.layers:
        reparameterize_heads(layer.self_attn, torch.randperm(HEADS) % kv_heads)
    source = save_model(model, tmp_path / "m")
    fitted = convert(model=source, kv_heads=kv_heads, data=text, tokens=1024, dtype=dtype).output
    pooled = convert(model=source, kv_heads=kv_heads, method="mean", output="mean").output
    assert compute_distance(compute_logits(load_model(fitted)), compute_logits(model)) < 1e-3
    assert compute_distance(compute_logits(load_model(pooled)), compute_logits(model)) > 0.1


def test_only_attention_changes_and_the_dtype_is_kept(tmp_path, text):
    source = save_model(build_llama().half(), tmp_path / "m")
    old, new = load_tensors(source), load_tensors(convert(model=source, kv_heads=2, data=text, tokens=1024).output)
    assert {tensor.dtype for tensor in new.values()} == {torch.float16}
    assert {name for name in old if not torch.equal(old[name], new[name])} == {n for n in old if "self_attn" in n}


def test_seed_determines_the_weights_with_sampled_text(teacher):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        result = convert(model=teacher, kv_heads=2, tokens=1024, seed=seed, output=name)
    assert "sampled" in result.fit.text
    assert have_same_weights("a", "b") and not have_same_weights("a", "c")


def test_more_calibration_tokens_reduce_kl(teacher, text):
    students = [convert(model=teacher, kv_heads=2, data=text, tokens=n, output=str(n)).output for n in (1024, 8192)]
    other = write_documents(students[0].with_name("other.jsonl"), generate_documents(40, seed=1))
    few, many = evaluate(teacher=teacher, student=students, data=other).results
    assert many.mean_kl < few.mean_kl


def test_a_non_finite_value_names_the_layer_and_writes_nothing(tmp_path, text):
    model = build_llama()
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    source = save_model(model, tmp_path / "m")
    with pytest.raises(RunError, match=r"model\.layers\.1"):
        convert(model=source, kv_heads=2, data=text, tokens=1024)
    assert list(tmp_path.iterdir()) == [source]


def test_killed_fit_resumes_to_the_same_weights(tmp_path, text):
    source = save_model(build_llama(num_hidden_layers=6), tmp_path / "m")
    options = {"model": source, "kv_heads": 2, "data": text, "tokens": 4096}
    argv = build_argv("convert", json=True, **options)
    process = start_process_and_wait_until(argv, (tmp_path / ".m-kv2.partial/fit/layer-1.safetensors").exists)
    process.kill()
    process.communicate()
    assert not (tmp_path / "m-kv2").exists()
    again = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "Resuming after layer" in again.stderr and json.loads(again.stdout)["after"]["kv_heads"] == 2
    assert have_same_weights("m-kv2", convert(output="uninterrupted", **options).output)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("content", ["", "A few words."])
def test_too_little_text_is_refused(teacher, tmp_path, content):
    (tmp_path / "few.txt").write_text(content)
    with pytest.raises(InputError, match=r"few\.txt is too short"):
        convert(model=teacher, kv_heads=2, data="few.txt")


def test_memory_budget_changes_layer_reads_but_not_the_weights(teacher, text, monkeypatch):
    def count_layer_reads(budget):
        reads.clear()
        convert_with(
            {"cache_memory_bytes": budget}, model=teacher, kv_heads=2, data=text, tokens=2048, output=str(budget)
        )
        return len(reads)

    reads, load = [], LayerLoader.load_student_layer
    monkeypatch.setattr(LayerLoader, "load_student_layer", lambda self, index: reads.append(index) or load(self, index))
    assert count_layer_reads(2**30) == 6 < count_layer_reads(0)  # Two layers, each fitted, propagated and tuned.
    assert have_same_weights(str(2**30), "0")


def test_query_key_tuning_runs_in_every_layer_and_reduces_kl(teacher, text, monkeypatch):
    class CheckedStage(TuneQueryKey):
        def propose_weights(self):
            candidate = super().propose_weights()
            pairs = zip(self.fit.weights.matrices, candidate.matrices, strict=True)
            assert [torch.equal(*pair) for pair in pairs] == [False, False, True, True]
            return candidate

    def measure_kl(*removed):
        overrides = NO_END_TO_END | remove_stages("tune_attention", *removed)
        return convert_with(overrides, log, model=teacher, kv_heads=1, data=text, tokens=8192, overwrite=True).fit.kl

    log = StageLog()
    monkeypatch.setitem(STAGES, "tune_query_key", CheckedStage)
    assert measure_kl() < 0.98 * measure_kl("tune_query_key")
    assert {result.layer_index for result in log.results if result.stage == "tune_query_key"} == {0, 1}


@pytest.mark.parametrize("factor", [3, torch.nan])
def test_stages_that_raise_the_validation_error_are_rejected(teacher, text, monkeypatch, factor):
    monkeypatch.setitem(STAGES, "scale", create_scaling_stage(factor))
    options, log = {"model": teacher, "kv_heads": 2, "data": text, "tokens": 2048}, StageLog()
    convert_with({"layer_stages": ()} | NO_END_TO_END, output="skipped", **options)
    convert_with({"layer_stages": ("scale",), "end_to_end.learning_rate": 20.0}, log, output="rejected", **options)
    assert [(result.stage, result.is_accepted) for result in log.results] == [("scale", False)] * 2 + [
        ("tune_end_to_end", False)
    ] * 3
    assert have_same_weights("skipped", "rejected")


def test_verbose_logs_each_stage(teacher, text, capsys):
    for verbose in (False, True):
        convert(model=teacher, kv_heads=2, data=text, tokens=1024, verbose=verbose, overwrite=True)
        assert (
            bool(re.search(r"Layer 1, refit_output: held-out error 0\.\d+ -> 0\.\d+", capsys.readouterr().err))
            == verbose
        )


def test_ablation_command_applies_overrides_to_the_first_layers(teacher, text):
    import ablation

    argv = [
        str(teacher),
        *format_flags(kv_heads=2, data=text, tokens=1024, layers=1, set="layer_stages=[refit_output]"),
    ]
    output = CliRunner().invoke(ablation.main, argv, catch_exceptions=False).stdout
    assert re.findall(r"^\| +(\d+) +\| (\w+)", output, re.MULTILINE) == [("0", "refit_output")] and "KL" in output
    assert "no field 'typo'" in CliRunner().invoke(ablation.main, [*argv, "--set", "merge.typo=1"]).stderr


def test_retrieval_windows_raise_the_sensitivity_of_heads_that_only_they_activate():
    architecture = Architecture(FAMILIES["llama"], {}, {}, None, 1, 8, query_heads=2, kv_heads=2, head_dim=4)

    def create_gradients(head_scales):
        hidden = torch.randn(1, 512, 8)
        return [
            LayerGradients(
                hidden, hidden, [hidden * torch.tensor(head_scales).repeat_interleave(4)] * 3, {}, torch.ones(1, 512, 1)
            )
        ]

    torch.manual_seed(0)
    text, retrieval = create_gradients([1.0, 1.0]), create_gradients([0.0, 1.0])
    without, with_retrieval = (
        combine_gradients(architecture, text, batches, FitConfig()) for batches in ([], retrieval)
    )
    assert (with_retrieval.keys / without.keys).tolist() == pytest.approx(
        [1, 1 + RetrievalConfig().head_weight], rel=0.15
    )


def test_backtracking_recovers_a_gain_from_a_learning_rate_that_is_too_high(teacher, text):
    def count_accepted(max_halving_count):
        overrides = {"layer_stages": ("refit_output", "tune_attention"), "layer_tuning.learning_rate": 1.5}
        overrides |= NO_END_TO_END | {"max_halving_count": max_halving_count}
        log = StageLog()
        convert_with(overrides, log, model=teacher, kv_heads=2, data=text, tokens=2048, overwrite=True)
        return sum(result.is_accepted for result in log.results if result.stage == "tune_attention")

    assert count_accepted(0) == 0 < count_accepted(FitConfig().max_halving_count)


def test_halving_recovers_a_gain_from_a_rejected_end_to_end_update(teacher, text):
    log, overrides = StageLog(), {"layer_stages": ("refit_output",), "end_to_end.learning_rate": 2.5}
    result = convert_with(overrides, log, model=teacher, kv_heads=2, data=text, tokens=2048)
    first, *_, last = [entry for entry in log.results if entry.stage == "tune_end_to_end"]
    assert not first.is_accepted and last.is_accepted
    assert result.fit.kl == last.checks[0].after < last.checks[0].before


def test_rotating_values_changes_no_output_and_evens_out_their_scales(teacher):
    model, architecture = load_model(teacher), parse_architecture(resolve_model_source(teacher))
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight[::8] *= 30
    expected = compute_logits(model)
    attention.load_state_dict(rotate_values(architecture, attention.state_dict(), seed=0))
    norms = attention.v_proj.weight.norm(dim=1)
    assert compute_distance(compute_logits(model), expected) < 1e-4 and norms.max() < 5 * norms.median()
