"""What an output and a report record, and what they must not reveal."""

import base64
import re
from pathlib import Path

import yaml

from helpers.models import build_llama, edit_config, edit_json, save_model
from helpers.text import generate_documents, write_documents
from mqa_convert import convert
from mqa_distill import distill
from mqa_eval import evaluate


def test_no_published_file_reveals_a_directory_or_the_text(tmp_path):
    private = tmp_path / "secret-client"
    model = save_model(build_llama(), private / "base")
    edit_config(model, _name_or_path=str(private), finetuning={"base_model_name_or_path": str(private)})
    edit_json(model / "tokenizer_config.json", special_tokens_map_file=str(private / "map.json"))
    (model / "README.md").write_text(f"---\ndatasets: [{private}/a, secret-client/b.jsonl, allenai/c4]\n---\n")
    data = write_documents(private / "text.jsonl", [f"confidential {text}" for text in generate_documents(50)])
    student = convert(
        model=model, kv_heads=2, data="secret-client/*.jsonl", tokens=1024, output=private / "a/final"
    ).output
    trained = distill(teacher=model, student=student, data=data, steps=2, seq_len=32, output=private / "b/final").output
    evaluate(teacher=model, student=[student, trained], data=data, speed=True, speed_context=16, html="report.html")
    report = Path("report.html").read_text()
    plots = b"".join(map(base64.b64decode, re.findall(r'base64,([^"]+)', report)))
    for content in (report.encode(), plots, *(path.read_bytes() for path in (*student.iterdir(), *trained.iterdir()))):
        assert not any(word.encode() in content for word in ("secret-client", tmp_path.name, "confidential"))
    assert b"final (2)" in plots and "allenai/c4" in (trained / "README.md").read_text()


def test_lineage_covers_every_step(teacher, tmp_path):
    texts = [write_documents(tmp_path / f"{seed}.jsonl", generate_documents(60, seed)) for seed in range(4)]
    student, token_count = convert(model=teacher, kv_heads=2, data=texts[0], tokens=1024).output, 0
    for text, steps in zip(texts[1:], (3, 4), strict=False):
        result = distill(teacher=teacher, student=student, data=text, steps=steps, seq_len=32, batch_size=4)
        student, token_count = result.output, token_count + result.best_step * 128
    card, recipe = (student / "README.md").read_text(), yaml.safe_load((student / "mqa_recipe.yaml").read_text())
    assert re.findall(r"mqa-(convert|distill) .*?(?:--steps (\d)|$)", card, re.MULTILINE) == [
        ("convert", ""),
        ("distill", "3"),
        ("distill", "4"),
    ]
    assert (
        token_count > 512 and f"distilled for {token_count:,} tokens in 2 runs" in card and "of the local text" in card
    )
    assert [step["options"]["data"]["name"] for step in recipe["lineage"]] == ["0.jsonl", "1.jsonl", "2.jsonl"]
    student = convert(model=student, kv_heads=1, method="mean", data=texts[3]).output
    scores = evaluate(teacher=teacher, student=student, data=texts, max_tokens=50).results
    assert [score.fitted_on_text for score in scores] == [True, True, True, False]


def test_licence_files_are_copied_and_tags_of_absent_files_are_dropped(source):
    licences = {"LICENCE", "license.txt", "MODEL_LICENSE", "LICENSE.MIT", "Notice.md", "COPYING"}
    for name in (*licences, "check_license.py", "license.key"):
        (source / name).write_text(name)
    (source / "README.md").write_text("---\ntags: [ONNX, chat, transformers.js]\n---\n")
    output = convert(model=source, kv_heads=1, method="mean").output
    assert {path.name for path in output.iterdir() if path.read_bytes() == path.name.encode()} == licences
    assert yaml.safe_load((output / "README.md").read_text().split("---")[1])["tags"] == ["chat", "mqa-tools"]
