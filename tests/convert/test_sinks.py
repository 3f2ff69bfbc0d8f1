import itertools

import pytest
import torch

from helpers.fit import NO_END_TO_END, convert_with, create_scaling_stage, open_fitted_layers, remove_stages
from helpers.models import build_llama, compute_distance, load_model, load_tensors, save_model
from helpers.text import VOCAB_SIZE, build_hf_tokenizer, write_documents
from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.calibration.dataset import Batch, CalibrationSet
from mqa_convert.fit.config import SinkConfig
from mqa_convert.fit.end_to_end.tuner import EndToEndTuner
from mqa_convert.fit.end_to_end.tuning import tune_end_to_end
from mqa_convert.fit.layerwise.fit_layer import STAGES
from mqa_convert.fit.layerwise.gradient_tuning import AttentionTuner
from mqa_convert.fit.sinks.detection import compute_first_token_stats
from mqa_convert.fit.sinks.repair import RepairSinks
from mqa_convert.fit.sinks.rollback import measure_sink_change

EVERY_TOKEN = torch.arange(VOCAB_SIZE)[:, None]
SINK_LAYER, SIGNAL = 1, 16
# The sink model cannot retrieve, and has true sinks throughout a repetitive window.
NO_RETRIEVAL = {"retrieval.fraction": 0}


@pytest.fixture(scope="module")
def sink_model(tmp_path_factory):
    """Its second layer averages the context, which is large only where that is short, and squares the average."""
    model = build_llama(num_hidden_layers=3)
    first, sink_layer = model.model.layers[:2]
    model.model.embed_tokens.weight *= 20
    for output_matrix in (model.model.embed_tokens.weight.T, first.self_attn.o_proj.weight, first.mlp.down_proj.weight):
        output_matrix[:SIGNAL] = 0
    sink_layer.self_attn.q_proj.weight.zero_()
    sink_layer.self_attn.o_proj.weight[SIGNAL:] = 0
    for projection in (sink_layer.mlp.gate_proj, sink_layer.mlp.up_proj):
        projection.weight.zero_()
        projection.weight[: 2 * SIGNAL, :SIGNAL] = torch.cat([torch.eye(SIGNAL), -torch.eye(SIGNAL)])
    sink_layer.mlp.down_proj.weight.zero_()
    sink_layer.mlp.down_proj.weight[-1] = 1000
    return save_model(model, tmp_path_factory.mktemp("models") / "sink_model")


@pytest.fixture(scope="module")
def uniform_text(tmp_path_factory):
    """Text with no common tokens, whose average is near zero."""
    ids = torch.randint(2, VOCAB_SIZE, (60, 400), generator=torch.manual_seed(0))
    texts = [build_hf_tokenizer().decode(row).replace("\ufffd", "").replace("\0", "") for row in ids]
    return write_documents(tmp_path_factory.mktemp("text") / "uniform_text.jsonl", texts)


def measure_sink_norms(model):
    return load_model(model)(EVERY_TOKEN, output_hidden_states=True).hidden_states[SINK_LAYER + 1].norm(dim=-1)


def measure_sink_errors(model, reference):
    expected = measure_sink_norms(reference)
    return (measure_sink_norms(model) - expected).abs() / expected.clamp(min=expected.median())


def test_repair_restores_lost_sinks(sink_model, uniform_text):
    def count_lost_sinks(output, overrides):
        options = {"model": sink_model, "kv_heads": 1, "data": uniform_text, "tokens": 4096, "output": output}
        return int(
            (
                measure_sink_errors(
                    convert_with(NO_END_TO_END | NO_RETRIEVAL | overrides, **options).output, sink_model
                )
                > 0.5
            ).sum()
        )

    assert count_lost_sinks("repaired", {}) == 0
    assert count_lost_sinks("unrepaired", remove_stages("repair_sinks")) >= 10


def test_repair_adds_no_false_sinks_to_text(sink_model, uniform_text, monkeypatch):
    def measure_false_sinks(output, limit):
        overrides = {"layer_stages": (*remove_stages("repair_sinks")["layer_stages"], "repair_sinks")}
        overrides |= NO_END_TO_END | NO_RETRIEVAL | {"sinks.max_false_sink_increase": limit}
        student = convert_with(overrides, model=sink_model, kv_heads=1, data=uniform_text, tokens=4096, output=output)
        ids = torch.randint(2, VOCAB_SIZE, (16, 256), generator=torch.manual_seed(1))
        actual, expected = (
            load_model(model)(ids, output_hidden_states=True).hidden_states[SINK_LAYER + 1].norm(dim=-1)
            for model in (student.output, sink_model)
        )
        return float((actual > 2 * expected).float().mean())

    class RepairBeforeMlp(RepairSinks):
        def propose_weights(self):
            with monkeypatch.context() as patch:
                patch.setattr(AttentionTuner, "backward_layer_error", AttentionTuner.backward_attention_error)
                return super().propose_weights()

    assert measure_false_sinks("repaired", SinkConfig().max_false_sink_increase) < 0.002
    monkeypatch.setitem(STAGES, "repair_sinks", RepairBeforeMlp)
    assert measure_false_sinks("rejected", 0) < 0.002
    assert measure_false_sinks("accepted", 1) > 0.002


@pytest.mark.parametrize("factor", [3, torch.nan])
def test_repair_that_raises_the_error_is_rejected(sink_model, uniform_text, monkeypatch, factor):
    monkeypatch.setitem(STAGES, "repair_sinks", create_scaling_stage(factor, RepairSinks))
    log = StageLog()
    convert_with(NO_END_TO_END, log, model=sink_model, kv_heads=2, data=uniform_text, tokens=1024)
    repairs = [(result.layer_index, result.is_accepted) for result in log.results if result.stage == "repair_sinks"]
    assert repairs == [(SINK_LAYER, False)]


@pytest.mark.parametrize(("corrupted_layer", "first_step"), [(0, 0), (1, 0), (1, 8)])
def test_end_to_end_tuning_rolls_back_layers_that_lose_a_sink(
    sink_model, uniform_text, monkeypatch, corrupted_layer, first_step
):
    run_step, steps, tuners = EndToEndTuner.step, itertools.count(), []

    def corrupt_update(tuner, *arguments):
        run_step(tuner, *arguments)
        tuners.append(tuner)
        if next(steps) >= first_step and tuner.frozen_layer_count <= corrupted_layer:
            weight = tuner.get_initial_tensors(corrupted_layer)["o_proj.weight"]
            cache[corrupted_layer, "o_proj", "delta"] = 30 * weight.roll(1, 0)

    monkeypatch.setattr(EndToEndTuner, "step", corrupt_update)
    options = {"model": sink_model, "kv_heads": 2, "data": uniform_text, "tokens": 6144, "dtype": "float32"}
    with (
        open_fitted_layers(remove_stages("repair_sinks"), **options) as (context, state),
        context.create_scratch_cache() as cache,
    ):
        tune_end_to_end(context, state, cache)
        tuned, fitted = (
            [get(index) for index in range(3)] for get in (tuners[0].get_tensors, tuners[0].get_initial_tensors)
        )
    for name, layers in (("tuned", tuned), ("fitted", fitted)):
        model = build_llama(num_hidden_layers=3, num_key_value_heads=2)
        attention = {
            f"model.layers.{index}.self_attn.{key}": layers[index][key] for index in range(3) for key in layers[index]
        }
        model.load_state_dict(load_tensors(sink_model) | attention)
        model.save_pretrained(name)
    assert measure_sink_errors("tuned", "fitted").max() <= SinkConfig().tolerance
    changed = {
        index for index in range(3) if not torch.equal(tuned[index]["o_proj.weight"], fitted[index]["o_proj.weight"])
    }
    assert changed == set(range(0 if first_step else corrupted_layer + 1, 3))


def test_sink_change_detects_lost_false_and_non_finite_sinks():
    first_tokens, text = torch.full((8, 1, 4), 100.0), torch.ones(2, 5, 4)

    def is_within_tolerance(*actual):
        return measure_sink_change([first_tokens, text], actual) <= SinkConfig().tolerance

    assert is_within_tolerance(1.2 * first_tokens, -text)
    assert not is_within_tolerance(first_tokens.index_fill(0, torch.tensor(3), 70), text)
    assert not is_within_tolerance(first_tokens, text.index_fill(1, torch.tensor(2), 50))
    assert not is_within_tolerance(first_tokens * torch.nan, text)


def test_sink_layer_is_detected_despite_windows_that_consist_of_sinks():
    batches = [Batch(torch.zeros(2, 5)) for _ in range(5)]
    calibration = CalibrationSet(batches[:3], batches[3:4], [], batches[4:], [])
    small, large = torch.ones(2, 5, 4), torch.full((2, 5, 4), 100.0)

    def builds_sink(*outputs):
        inputs, outputs = dict.fromkeys(batches, small), dict(zip(batches, outputs, strict=True))
        return compute_first_token_stats(inputs, outputs, calibration, SinkConfig()).builds_sink

    assert builds_sink(large, small, small, large, large)
    assert not builds_sink(*[large] * 5)


def test_short_windows_reduce_the_error_on_first_tokens(teacher, text, monkeypatch):
    def measure_error(output):
        student = convert_with(NO_END_TO_END, model=teacher, kv_heads=1, data=text, tokens=8192, output=output).output
        actual, expected = (
            load_model(model)(EVERY_TOKEN, output_hidden_states=True).hidden_states[1] for model in (student, teacher)
        )
        return compute_distance(actual, expected)

    with_short_windows = measure_error("with")
    monkeypatch.setattr(AttentionTuner, "backward_layer_error", lambda *_: None)
    assert with_short_windows < 0.95 * measure_error("without")


def test_layer_that_raises_the_first_token_norm_always_tunes_all_projections(tmp_path, text):
    model, log = build_llama(num_hidden_layers=3), StageLog()
    model.model.embed_tokens.weight *= 20
    model.model.layers[2].mlp.down_proj.weight *= 1000
    options = {"model": save_model(model, tmp_path / "m"), "kv_heads": 2, "data": text, "tokens": 1024}
    convert_with({"layer_tuning.max_layers_without_improvement": 0}, log, **options)
    assert [result.layer_index for result in log.results if result.stage == "tune_attention"] == [2]
