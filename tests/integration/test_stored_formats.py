"""Files that commit d3ae3a1 wrote, in a directory /srv/project: outputs, recipes and version 1 training state."""

import json
import tarfile
from pathlib import Path

import pytest

from helpers.models import load_model
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.checkpoint.lineage import read_lineage
from mqa_core.checkpoint.source import resolve_model_source
from mqa_distill import distill
from mqa_eval import evaluate

ARCHIVE = Path(__file__).parents[1] / "data/format_v1.tar.xz"
OPTIONS = {"teacher": "tiny", "data": "text.jsonl", "steps": 12, "seq_len": 16, "batch_size": 1, "grad_accum": 2}
OPTIONS |= {"train": "attention", "dtype": "bfloat16", "eval_every": 3, "device": "cpu"}


@pytest.fixture(autouse=True)
def extract_archive(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for recipe in tmp_path.glob("*/mqa_recipe.yaml"):
        recipe.write_text(recipe.read_text().replace("/srv/project", str(tmp_path)))


def read_metrics(directory, key):
    return [json.loads(line).get(key, 0) for line in Path(directory, "mqa_metrics.jsonl").read_text().splitlines()]


def test_training_state_resumes_to_the_released_result(capsys):
    with pytest.raises(InputError, match="--seed was 0"):
        distill(output="interrupted", resume=True, seed=1, **OPTIONS)
    distill(output="interrupted", resume=True, **OPTIONS)
    assert "Resuming after step 6" in capsys.readouterr().err
    for key, tolerance in (("learning_rate", 1e-9), ("loss", 0.05)):  # bfloat16 kernels differ between CPUs.
        assert read_metrics("interrupted", key) == pytest.approx(read_metrics("tiny-kv1-distilled", key), rel=tolerance)


def test_output_is_overwritten_and_the_users_files_are_kept():
    for name in ("model.gguf", "LICENSE"):
        Path("tiny-kv1-distilled", name).write_text(name)
    output = convert(model="tiny", kv_heads=1, method="mean", output="tiny-kv1-distilled", overwrite=True).output
    assert {path.name for path in output.iterdir() if path.read_bytes() == path.name.encode()} == {
        "model.gguf",
        "LICENSE",
    }
    assert not (output / "mqa_metrics.jsonl").exists() and not list(output.glob("*.bak"))


def test_recipe_runs_and_its_steps_join_the_lineage_without_paths(tmp_path):
    recipe = "tiny-kv1-distilled/mqa_recipe.yaml"
    assert convert(recipe=recipe, output="converted").fit.tokens == 1024
    output = distill(recipe=recipe, student="tiny-kv1-distilled", data=None, steps=1).output
    lineage = read_lineage(resolve_model_source(output))
    assert [(step.command, step.tokens) for step in lineage[:2]] == [("convert", 1024), ("distill", 384)]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in output.iterdir())
    assert evaluate(teacher="tiny", student=output, data="text.jsonl").results[0].fitted_on_text


def test_default_student_is_refused_after_its_teacher_was_retrained():
    model = load_model("tiny")
    model.model.norm.weight += 1
    model.save_pretrained("tiny")
    with pytest.raises(InputError, match="was not converted from"):
        distill(output="out", **OPTIONS)


def test_version_2_state_resumes_on_all_files_packed_as_text_even_twice(tmp_path, monkeypatch):
    """Commit 11efa09 wrote it. That release read a directory's train and test files alike."""
    with tarfile.open(ARCHIVE.with_name("format_v2.tar.xz")) as archive:
        archive.extractall(tmp_path / "v2", filter="data")
    monkeypatch.chdir("v2")
    options = {"teacher": "tiny", "data": "chats", "steps": 12, "dtype": "float32", "eval_every": 3, "device": "cpu"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mqa_distill.runner.write_checkpoint", lambda *_: 1 / 0)
        distill(output="interrupted", resume=True, **options)
    distill(output="interrupted", resume=True, **options)
    assert read_metrics("interrupted", "loss") == pytest.approx(read_metrics("tiny-kv1-distilled", "loss"), rel=1e-3)
