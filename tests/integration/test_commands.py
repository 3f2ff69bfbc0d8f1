"""Printed commands, messages and side effects."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from helpers.models import edit_json
from helpers.text import generate_documents
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.data.corpus import resolve_corpus
from mqa_distill.cli import main as distill_command
from mqa_eval import evaluate
from mqa_eval.cli import main as eval_command


def run_printed_command(command_line, *extra_argv):
    name, *argv = shlex.split(command_line)
    command = {"mqa-distill": distill_command, "mqa-eval": eval_command}[name]
    result = CliRunner().invoke(command, [*argv, *extra_argv, "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_next_commands_run_and_keep_the_data_when_it_is_the_working_directory(source, text):
    shutil.copy(text, "my text.jsonl")
    for _ in range(2):
        conversion = convert(model="source", kv_heads=2, data=".", tokens=1024, overwrite=True)
        distillation = run_printed_command(conversion.next_command, "--steps", "2")
        (score,) = run_printed_command(distillation["next_command"], "--max-tokens", "100")["results"]
        assert (distillation["text"], score["text"], score["fitted_on_text"]) == (".", ".", True)
    assert resolve_corpus(".").files == (Path("my text.jsonl"),)


def test_hub_splits_are_selected_reported_and_passed_on(teacher, monkeypatch):
    def list_rows(seed):
        return [{"text": text} for text in generate_documents(60, seed)]

    splits = {"train_sft": list_rows(0), "test_sft": list_rows(1)}
    monkeypatch.setattr("mqa_core.data.corpus.load_streaming_dataset", lambda *_: splits)
    conversion = convert(model=teacher, kv_heads=2, data="owner/chats", tokens=1024)
    distillation = run_printed_command(conversion.next_command, "--steps", "2")
    assert (conversion.fit.split, distillation["split"]) == ("train_sft", "train_sft")
    for argv, expected in (([], ("test_sft", False)), (["--split", "train_sft"], ("train_sft", True))):
        (score,) = run_printed_command(distillation["next_command"], "--max-tokens", "100", *argv)["results"]
        assert (score["split"], score["fitted_on_text"]) == expected
    with pytest.raises(InputError, match="no --split dev"):
        evaluate(teacher=teacher, data="owner/chats", split="dev")
    with pytest.raises(InputError, match="--split applies to a hub data set"):
        evaluate(teacher=teacher, split="dev")


CHECK_SIDE_EFFECTS = """
import csv, logging, os, random, signal, sys, warnings
import accelerate.state, datasets, huggingface_hub.utils, torch, transformers
import mqa_convert.fit.pipeline, mqa_distill.runner, mqa_eval.runner, mqa_eval.report.plots, peft
from mqa_convert import convert
from mqa_distill import distill
from mqa_eval import evaluate

def get_settings():
    return (
        dict(os.environ), csv.field_size_limit(), datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, list(warnings.filters),
        logging.root.manager.disable, transformers.logging.get_verbosity(), accelerate.state.is_initialized(),
        huggingface_hub.utils.are_progress_bars_disabled(), torch.get_rng_state().tolist(), random.getstate(),
        torch.is_grad_enabled(), torch.get_num_threads(), list(map(signal.getsignal, signal.Signals)),
    )

before, teacher = get_settings(), sys.argv[1]
student = convert(model=teacher, kv_heads=2, data="text.csv", tokens=1024, quiet=True).output
student = distill(teacher=teacher, student=student, data="text.json", steps=2, train="lora", quiet=True).output
evaluate(teacher=teacher, student=student, max_tokens=99, html="report.html", speed=True, speed_context=16, quiet=True)
print([index for index, pair in enumerate(zip(before, get_settings())) if pair[0] != pair[1]])
"""


def test_quiet_python_calls_print_nothing_and_change_no_process_setting(source):
    Path("text.csv").write_text("\n".join(["text", *generate_documents(50)]))
    Path("text.json").write_text(json.dumps([{"text": text} for text in generate_documents(50)]))
    edit_json(source / "generation_config.json", temperature=0.5, max_length=50)  # transformers warns about both.
    result = subprocess.run([sys.executable, "-c", CHECK_SIDE_EFFECTS, source], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
