import json
from importlib import import_module
from pydoc_data.topics import topics

import pytest
import torch
import yaml
from click.testing import CliRunner
from transformers import AutoTokenizer

from helpers.fit import convert_with
from helpers.models import load_model
from helpers.processes import format_flags
from mqa_core.checkpoint.source import resolve_model_source

TEACHER = "HuggingFaceTB/SmolLM2-135M"


def run_command(name, **options):
    result = CliRunner().invoke(import_module(f"mqa_{name}.cli").main, format_flags(json=True, quiet=True, **options))
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.download
def test_a_real_model_converts_distils_and_still_writes_english(tmp_path):
    # At so few tokens, the fixed costs of the default settings would be most of the time.
    overrides = {"sinks.short_window_lengths": (2, 16), "sinks.repair_steps": 24, "calibration.batch_tokens": 256}
    overrides |= {"end_to_end.extra_token_ratio": 0.25}
    convert_with(overrides, model=TEACHER, kv_heads=1, tokens=1024)
    run_command("convert", model=TEACHER, kv_heads=1, method="mean", output="pooled")
    (tmp_path / "text.txt").write_text(topics["compound"][:20000], encoding="utf-8")
    trained = run_command("distill", teacher=TEACHER, data="text.txt", steps=8, seq_len=64)
    assert trained["output"] == "SmolLM2-135M-kv1-distilled" and trained["kl_after"] < trained["kl_before"]
    assert trained["retrieval_after"]["teacher_accuracy"] > 0.3
    scoring = {"teacher": TEACHER, "seq_len": 64, "max_tokens": 512, "retrieval_context": 256, "retrieval_facts": 6}
    evaluation = run_command("eval", student=[trained["output"], "pooled"], **scoring)
    fitted, pooled = evaluation["results"]
    assert 0 < fitted["drift"] < 1.5 and pooled["drift"] > 5
    assert evaluation["retrieval"][1]["teacher_accuracy"] > 0.5 > evaluation["retrieval"][1]["student_accuracy"]

    tokenizer, model = AutoTokenizer.from_pretrained(trained["output"]), load_model(trained["output"])
    ids = model.generate(**tokenizer("The weather today is", return_tensors="pt"), max_new_tokens=16, do_sample=False)
    teacher = load_model(resolve_model_source(TEACHER).directory)
    assert model.dtype == torch.bfloat16 and teacher(ids, labels=ids).loss < 3.5
    card = yaml.safe_load((tmp_path / trained["output"] / "README.md").read_text().split("---")[1])
    assert (card["base_model"], card["license"]) == (TEACHER, "apache-2.0")
    assert f"--revision {card['base_model_revision']}" in (tmp_path / trained["output"] / "README.md").read_text()
