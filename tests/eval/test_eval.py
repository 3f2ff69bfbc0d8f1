import json
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from helpers.models import HEAD_DIM, LLAMA_SIZES, build_config, build_llama, build_random_model, load_model, save_model
from helpers.processes import format_flags
from helpers.text import VOCAB_SIZE, build_hf_tokenizer, build_tokenizer, generate_documents
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.data.generation import sample_text
from mqa_core.data.windows import iterate_scoring_windows
from mqa_eval import evaluate
from mqa_eval.cli import main
from mqa_eval.evaluators.throughput import summarize_rates
from mqa_eval.results import Rate
from mqa_eval.statistics import compute_ratio_interval


@pytest.fixture
def prose(tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text("\n".join(generate_documents(8, seed=5)), encoding="utf-8")
    return path


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize(("stride", "batch"), [(32, 1), (32, 5), (7, 3)])
def test_metrics_equal_a_reference_computation(tmp_path, prose, bos, stride, batch):
    teacher, student = (save_model(build_llama(seed), tmp_path / str(seed), bos) for seed in (0, 1))
    options = {"seq_len": 32, "stride": stride, "batch_size": batch, "max_tokens": 201}
    (score,) = evaluate(teacher=teacher, student=student, data=prose, **options).results
    ids, models = build_hf_tokenizer().encode(prose.read_text())[:201], [load_model(teacher), load_model(student)]
    rows, targets, done = [], [], 0
    for start in range(0, 201, min(stride, 32 - bos)):
        end = min(start + 32 - bos, 201)
        window = torch.tensor([0] * bos + ids[start:end])
        new_count = min(end - done, len(window) - 1)
        if new_count:
            rows.append(torch.stack([model(window[None]).logits[0, -new_count - 1 : -1] for model in models]))
            targets.append(window[-new_count:])
        done = end
    (expected, actual), targets = torch.cat(rows, 1).log_softmax(-1), torch.cat(targets)
    losses = [float(torch.nn.functional.nll_loss(values, targets)) for values in (expected, actual)]
    kl = (expected.exp() * (expected - actual)).sum(-1)
    assert score.tokens == len(targets)
    assert [score.teacher_perplexity, score.student_perplexity] == pytest.approx(np.exp(losses), rel=1e-4)
    assert score.drift == pytest.approx(losses[1] - losses[0], abs=1e-4)
    assert [score.mean_kl, score.p99_kl] == pytest.approx([float(kl.mean()), float(kl.quantile(0.99))], rel=1e-3)
    assert score.top1_agreement == pytest.approx(float((expected.argmax(-1) == actual.argmax(-1)).float().mean()))


def test_bits_per_byte_and_word_perplexity(tmp_path, prose):
    teacher = save_model(build_llama(), tmp_path / "m", bos=True)
    (score,) = evaluate(teacher=teacher, data=prose, seq_len=32, stride=20).results
    nats = math.log(score.teacher_perplexity) * score.tokens
    assert score.teacher_bits_per_byte == pytest.approx(nats / math.log(2) / prose.stat().st_size, rel=3e-3)
    assert math.log(score.teacher_word_perplexity) == pytest.approx(nats / len(prose.read_text().split()), rel=1e-2)


@pytest.mark.parametrize("seed", range(30))
def test_no_token_is_scored_twice_and_bos_comes_once(seed):
    rng = random.Random(seed)
    bos, length, tokens = [0] * (seed % 2), rng.randint(3, 20), list(range(1, rng.randint(3, 100)))
    stride = rng.randint(1, length - 1)
    windows = list(iterate_scoring_windows(tokens, length, stride, bos))
    assert [token for window in windows for token in window.ids[window.first_scored_index :]] == tokens[1 - len(bos) :]
    assert all(len(window.ids) <= length and window.ids.count(0) == len(bos) for window in windows)


def test_interval_has_95_percent_coverage():
    generator = np.random.default_rng(0)
    intervals = [compute_ratio_interval(generator.normal(2.0, 3.0, 5) * 10, np.full(5, 10.0)) for _ in range(300)]
    assert 0.91 < np.mean([low < 2.0 < high for low, high in intervals]) < 0.99


def test_a_model_against_itself_and_several_students_and_texts(teacher, student, prose, text):
    results = evaluate(teacher=teacher, student=[teacher, student], data=[prose, text], max_tokens=500).results
    assert [(r.student, r.text) for r in results] == [
        (str(s), str(t)) for s in (teacher, student) for t in (prose, text)
    ]
    assert (results[0].drift, results[0].mean_kl, results[0].top1_agreement) == (0, 0, 1)
    assert results[2].mean_kl > 0.05 and results[2].worst_windows[0].drift >= results[2].median_window_drift


def test_max_drift_sets_the_exit_status(teacher, student):
    argv = format_flags(teacher=teacher, student=student, max_tokens=600)
    report = json.loads(CliRunner().invoke(main, [*argv, "--json"]).stdout)
    drift = report["results"][0]["drift"]
    assert "sampled" in report["results"][0]["text"] and report["versions"]["torch"]
    for limit, status in ((drift + 0.01, 0), (drift - 0.01, 1)):
        result = CliRunner().invoke(main, [*argv, f"--max-drift={limit}"])
        assert result.exit_code == status and f"{drift:+.3f}" in result.stdout


def test_each_stream_name_samples_its_own_text(teacher):
    model = load_model(teacher)
    first, again, other = (sample_text(model, build_tokenizer(), 8, 40, 0, stream_name) for stream_name in "aab")
    assert torch.equal(first, again) and not {*map(tuple, first.tolist())} & {*map(tuple, other.tolist())}


def test_special_token_is_never_sampled_twice_in_a_row(teacher):
    model, tokenizer = load_model(teacher), build_hf_tokenizer()
    model.lm_head.bias = torch.nn.Parameter(50.0 * (torch.arange(VOCAB_SIZE) == tokenizer.eos_token_id))
    ends = sample_text(model, build_tokenizer(), 8, 40, 0, "a")[:, 20:] == tokenizer.eos_token_id
    assert (ends[:, 1:] != ends[:, :-1]).all()


def test_scoring_on_calibration_text_is_flagged(teacher, text, prose):
    student = convert(model=teacher, kv_heads=2, data=text, tokens=1024).output
    Path("copy.jsonl").write_bytes(text.read_bytes())
    results = evaluate(teacher=teacher, student=student, data=["copy.jsonl", prose], max_tokens=100).results
    assert [result.fitted_on_text for result in results] == [True, False]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_speed_reads_the_real_cache(teacher, student, prose, cache):
    options = {"speed_context": [16, 64], "speed_batch": [2], "memory": 1, "cache": cache}
    result = evaluate(teacher=teacher, student=student, data=prose, speed=True, **options)
    per_head = 2 * 2 * HEAD_DIM * 4
    assert [info.cache_bytes_per_token for info in (result.teacher, *result.students)] == [6 * per_head, 2 * per_head]
    assert [speed.context for speed in result.speed] == [16, 64]
    timing = result.speed[1].student_timing
    assert timing.largest_batch == (2**30 - result.students[0].weight_bytes) // (64 * 2 * per_head)
    assert result.speed[1].decode_speedup == timing.decode.median / result.speed[1].teacher_timing.decode.median


@pytest.mark.parametrize(("options", "message"), [({"seq_len": 129}, "128-token"), ({"stride": 129}, "skip text")])
def test_impossible_windows_are_refused(teacher, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(teacher=teacher, **options)


def test_clean_up_tokenization_spaces_causes_no_warning(source, text, monkeypatch):
    settings, warnings = source / "tokenizer_config.json", []
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"clean_up_tokenization_spaces": True}))
    monkeypatch.setattr("logging.Logger.warning_once", lambda _, message, *args, **kwargs: warnings.append(message))
    student = convert(model=source, kv_heads=2, data=text, tokens=1024).output
    evaluate(teacher=source, student=student, data=text, max_tokens=50, html="page.html")
    assert warnings == []


def test_rates_are_summarized_for_each_model():
    assert summarize_rates([[5, 10], [1, 40], [2, 30]]) == [Rate(2, 1, 5), Rate(30, 10, 40)]


@pytest.mark.parametrize(("model_type", "settings"), [("gemma2", {}), ("gpt_oss", {"num_local_experts": 4})])
def test_speed_uses_the_models_own_back_end_and_sliding_windows(tmp_path, prose, model_type, settings, monkeypatch):
    model = build_random_model(build_config(model_type, **LLAMA_SIZES, sliding_window=8, **settings))
    teacher = save_model(model.half(), tmp_path / "m")
    conversion = convert(model=teacher, kv_heads=2, method="mean", context=64)
    options = {"teacher": teacher, "student": conversion.output, "data": prose, "speed": True, "speed_context": 64}
    result = evaluate(speed_batch=1, memory=1, **options)
    (info,), (speed,) = result.students, result.speed
    assert (speed.attention, result.dtype, info.cache_dtype) == ("eager", "float32", "float16")
    assert info.cache_bytes_per_token == conversion.after.cache_bytes_per_token
    assert speed.student_timing.largest_batch == (2**30 - info.weight_bytes) // conversion.after.cache_bytes
    monkeypatch.setattr("mqa_eval.runner.load_model", None)  # The option must be refused before any weights load.
    with pytest.raises(InputError, match="--attention sdpa is not available"):
        evaluate(attention="sdpa", **options)


def test_json_has_no_infinity(teacher, student, prose):
    output = CliRunner().invoke(
        main, format_flags(teacher=teacher, student=student, data=prose, max_drift="inf", json=True)
    )
    assert json.loads(output.stdout, parse_constant=pytest.fail)["max_drift"] is None


def test_full_temporary_directory_is_named(teacher, prose, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    result = CliRunner().invoke(main, format_flags(teacher=teacher, data=prose))
    assert (
        result.exit_code == 1
        and f"{tempfile.gettempdir()}: No space left" in result.stderr
        and "TMPDIR" in result.stderr
    )
