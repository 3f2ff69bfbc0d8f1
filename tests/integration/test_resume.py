"""Signals, resumption and several processes."""

import copy
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers.models import have_same_weights, load_tensors
from helpers.processes import build_argv, format_flags, start_process_and_wait_until
from helpers.text import build_tokenizer, generate_documents, write_chats, write_documents
from mqa_convert import convert
from mqa_core import InputError, RunError
from mqa_core.data.corpus import resolve_corpus
from mqa_core.storage import run_state
from mqa_distill import distill, runner, setup, train_state, train_step
from mqa_distill.loaders import text as text_loader
from mqa_distill.loaders.base import DataLoaderState
from mqa_distill.signals import defer_termination
from mqa_distill.validation import Validator

STATE = Path(".out.partial/state")


@pytest.fixture
def options(teacher, student, text):
    return {"teacher": teacher, "student": student, "data": text, "steps": 120, "seq_len": 32, "batch_size": 8}


def count_logged_steps():
    metrics = STATE / "mqa_metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def read_losses(directory):
    return [json.loads(line).get("loss") for line in Path(directory, "mqa_metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("signal_number", "changes"),
    [
        (signal.SIGINT, {"dtype": "bfloat16"}),
        (signal.SIGHUP, {"data": None}),
        (signal.SIGKILL, {"train": "lora"}),
    ],
)
def test_resumed_run_equals_an_uninterrupted_one(options, signal_number, changes, monkeypatch):
    options = {name: value for name, value in (options | {"steps": 90, "batch_size": 2} | changes).items() if value}
    saves = {"save_every": 7} if signal_number == signal.SIGKILL else {}
    process = start_process_and_wait_until(
        build_argv("distill", output="out", **options, **saves), lambda: count_logged_steps() > 55
    )
    process.send_signal(signal_number)
    errors = process.communicate()[1]
    assert signal_number == signal.SIGKILL or (process.returncode == 1 and "--resume" in errors)
    assert not Path("out").exists()
    with pytest.raises(InputError, match="--resume"):
        distill(output="out", **options)
    with pytest.raises(InputError, match=r"--temperature was 1\.0, not 2\.0"):
        distill(output="out", resume=True, temperature=2, **options)
    with monkeypatch.context() as later_release:
        later_release.setattr(setup, "compute_default_learning_rate", lambda *_: 1.0)
        assert distill(output="out", resume=True, **options).best_step > 55
    distill(output="uninterrupted", **options)
    assert have_same_weights("out", "uninterrupted") and read_losses("out") == read_losses("uninterrupted")


def test_interrupted_save_keeps_the_previous_state(options, monkeypatch):
    options, real = options | {"steps": 12, "save_every": 4}, run_state.save_file

    def interrupt_second_save(tensors, path, metadata):
        real(tensors, path, metadata)
        if metadata and json.loads(metadata["record"])["step"] == 8:
            path.write_bytes(path.read_bytes()[:100])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_state, "save_file", interrupt_second_save)
        distill(output="out", **options)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="format version 3"):
        patch.setattr(train_state, "FORMAT_VERSION", 1)
        distill(output="out", resume=True, **options)
    assert have_same_weights(distill(output="out", resume=True, **options).output, distill(**options).output)


def launch_processes(*argv):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run([*launcher, "--nproc-per-node=2", *argv], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


@pytest.mark.parametrize("program", [("-m", "mqa_distill"), (Path(__file__).parents[1] / "helpers/fsdp_on_cpu.py",)])
def test_two_processes_equal_one_and_only_one_writes(options, tmp_path, program, monkeypatch):
    options |= {"steps": 6, "dtype": "float32", "device": "cpu", "grad_accum": 2, "save_every": 3}
    argv = format_flags(**options | {"batch_size": 4, "output": "two", "json": True})
    with monkeypatch.context() as patch:
        # Where it sees a GPU, accelerate's barrier wants one for each process.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        report = json.loads(launch_processes(*program, *argv))
    one = distill(output="one", **options)
    assert (report["tokens"], report["best_step"]) == (one.tokens, 6)
    assert read_losses("two")[1:] == pytest.approx(read_losses("one")[1:], rel=1e-5)
    torch.testing.assert_close(load_tensors("two"), load_tensors("one"), atol=2e-5, rtol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


@pytest.mark.parametrize("has_prompts", [False, True])
def test_a_sharded_teacher_generates_the_same_text(options, has_prompts, monkeypatch):
    data = write_chats(Path("prompts.jsonl"), 40, with_answers=False) if has_prompts else None
    options = {name: value for name, value in (options | {"data": data}).items() if value}
    options |= {"steps": 2, "dtype": "float32", "device": "cpu", "seq_len": 24, "on_policy_fraction": 0}
    argv = format_flags(**options | {"batch_size": 4, "output": "two"})
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        launch_processes(Path(__file__).parents[1] / "helpers/fsdp_on_cpu.py", *argv)
    distill(output="one", **options)
    assert read_losses("two")[1:] == pytest.approx(read_losses("one")[1:], rel=1e-5)


@pytest.fixture
def damaged_run(options, tmp_path, monkeypatch):
    """Options and documents of a run that has failed at a damaged row, in the third shuffle block."""
    monkeypatch.setattr(text_loader, "SHUFFLE_BLOCK_TOKENS", 2**15)
    documents, path = generate_documents(2200), tmp_path / "data.jsonl"
    options |= {
        "data": write_documents(path, documents),
        "steps": 10,
        "seq_len": 128,
        "batch_size": 56,
        "train": "query",
    }
    lines = path.read_text().splitlines()
    token_counts = itertools.accumulate(len(build_tokenizer().encode(document)) + 1 for document in documents)
    row_index = next(index for index, count in enumerate(token_counts) if count > 75000)
    path.write_text("\n".join([*lines[:row_index], lines[row_index][:-2], *lines[row_index + 1 :]]))
    with pytest.raises(InputError, match=f"Line {row_index + 1} "):
        distill(output="out", **options)
    return options, documents


def test_run_resumes_after_a_damaged_row_is_repaired_but_not_after_an_edit(damaged_run, capsys):
    options, documents = damaged_run
    write_documents(options["data"], [*documents[:500], documents[500][::-1], *documents[501:]])
    with pytest.raises(InputError, match=r"Cannot resume.*--data.*changed"):
        distill(output="out", resume=True, **options)
    write_documents(options["data"], documents)
    distill(output="out", resume=True, **options)
    assert "Resuming after step 9" in capsys.readouterr().err
    assert have_same_weights("out", distill(**options).output)


def test_loader_keeps_its_order_when_text_is_appended(tmp_path):
    def create_loader(document_count):
        path = write_documents(tmp_path / f"{document_count}.jsonl", generate_documents(document_count))
        return text_loader.TextLoader(resolve_corpus(path), build_tokenizer(), 32, seed=0)

    first, resumed = create_loader(100), create_loader(300)
    first.load_state(DataLoaderState())
    first.get_next_batch(4)
    resumed.load_state(copy.deepcopy(first.state))
    assert torch.equal(first.get_next_batch(4).windows, resumed.get_next_batch(4).windows)
    assert torch.equal(first.validation_batch.windows, resumed.validation_batch.windows)


@pytest.mark.parametrize(
    ("module", "name", "failing_call", "saved_step"),
    [
        (train_step, "compute_distillation_loss", 5, 5),
        (Validator, "compute_scores", 1, 4),
        (runner, "write_checkpoint", 0, 8),
    ],
    ids=["step", "validation", "export"],
)
def test_error_saves_a_state_that_resumes_exactly(options, monkeypatch, capsys, module, name, failing_call, saved_step):
    options |= {"steps": 8, "eval_every": 4}
    function, calls = getattr(module, name), itertools.count()

    def fail_once(*arguments):
        if next(calls) == failing_call:
            raise MemoryError
        return function(*arguments)

    monkeypatch.setattr(module, name, fail_once)
    with pytest.raises(RunError, match="Out of memory"):
        distill(output="out", **options)
    assert f"Saved at step {saved_step}" in capsys.readouterr().err
    with pytest.raises(InputError, match="mqa-distill --resume"):
        convert(model=options["teacher"], kv_heads=2, method="mean", output="out")
    convert(model=options["teacher"], kv_heads=2, data=options["data"], tokens=1024, output="out", overwrite=True)
    distill(output="out", resume=True, overwrite=True, **options)
    assert f"Resuming after step {saved_step}" in capsys.readouterr().err
    assert have_same_weights("out", distill(output="all", **options).output) and read_losses("out") == read_losses(
        "all"
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_requests_a_stop(signal_number):
    with defer_termination() as stop_requested:
        signal.raise_signal(signal_number)
    assert stop_requested.is_set()
