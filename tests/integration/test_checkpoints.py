"""Checkpoints as people have them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from helpers.models import build_llama, compute_logits, edit_config, edit_json, load_model, load_tensors, save_model
from helpers.processes import build_argv, format_flags
from helpers.text import VOCAB_SIZE
from mqa_convert import convert
from mqa_convert.cli import main as convert_command
from mqa_distill import distill
from mqa_distill.cli import main as distill_command
from mqa_eval import evaluate
from mqa_eval.cli import main as eval_command

WEIGHTS = "model.safetensors"


def rewrite_weights(directory, change):
    save_file({name: t.clone() for name, t in change(load_tensors(directory)).items()}, directory / WEIGHTS)


def replace_with_symlinks(directory):
    Path("blobs").mkdir()
    for path in list(directory.iterdir()):
        path.rename(f"blobs/{path.name}").chmod(0o444)
        path.symlink_to(f"../blobs/{path.name}")


def replace_with_pickle(directory, **kwargs):
    torch.save(load_tensors(directory), directory / "pytorch_model.bin", **kwargs)
    (directory / WEIGHTS).unlink()


def add_remote_code(directory):
    (directory / "custom.py").write_text("raise SystemExit('remote code ran')")
    edit_config(directory, auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})


def add_merged_adapter(directory):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(load_model(directory), config).save_pretrained(directory)


def rename_weights(directory):
    (directory / WEIGHTS).rename(directory / "other.safetensors")
    (directory / WEIGHTS).write_text("obsolete")
    edit_config(directory, transformers_weights="other.safetensors")


FORMS = {
    "merged adapter": add_merged_adapter,
    "explicit weights file": rename_weights,
    "tie flag with a distinct head": lambda directory: edit_config(directory, tie_word_embeddings=True),
    "links": replace_with_symlinks,
    "pickle": replace_with_pickle,
    "remote code": add_remote_code,
    "legacy keys": lambda directory: edit_config(
        directory,
        ("dtype", "rope_parameters", "num_key_value_heads", "head_dim"),
        torch_dtype="float32",
        rope_theta=1e4,
    ),
    "stale buffer": lambda directory: rewrite_weights(
        directory, lambda old: old | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    ),
    "no prefix": lambda directory: rewrite_weights(
        directory, lambda old: {n.removeprefix("model."): t for n, t in old.items()}
    ),
}


@pytest.mark.parametrize("method", ["mean", "fit"])
@pytest.mark.parametrize("form", FORMS)
def test_converts_like_a_clean_one(source, teacher, text, form, method):
    FORMS[form](source)
    options = {"kv_heads": 2, "method": method, "data": text, "tokens": 1024}
    variant, clean = (convert(model=model, **options).output for model in (source, teacher))
    assert torch.equal(compute_logits(load_model(variant)), compute_logits(load_model(clean)))
    assert not any(path.is_symlink() or path.suffix in (".py", ".bin") for path in variant.iterdir())
    assert evaluate(teacher=source, student=teacher, data=text, max_tokens=50).results[0].drift == 0


def test_a_tied_head_that_is_stored_twice_stays_tied(tmp_path, text):
    source = save_model(build_llama(tie_word_embeddings=True), tmp_path / "m")
    rewrite_weights(source, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"]})
    result = distill(
        teacher=source, student=convert(model=source, kv_heads=2, method="mean").output, data=text, steps=9
    )
    stored = load_tensors(result.output)
    assert result.best_step and torch.equal(stored["lm_head.weight"], stored["model.embed_tokens.weight"])


def replace_with_index(directory, shard):
    (directory / WEIGHTS).unlink()
    (directory / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))


def replace_with_pickled_code(directory):
    (directory / WEIGHTS).unlink()
    torch.save({"weight": Path("x")}, directory / "pytorch_model.bin")


FAULTS = {
    "model.safetensors is truncated": lambda directory: os.truncate(directory / WEIGHTS, 50000),
    "Git LFS pointer": lambda directory: (directory / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"),
    "gone.safetensors is missing": lambda directory: replace_with_index(directory, "gone.safetensors"),
    "in its directory": lambda directory: replace_with_index(directory, "../other.safetensors"),
    "has no weights": lambda directory: (directory / WEIGHTS).unlink(),
    "PyTorch before 1.6": lambda directory: replace_with_pickle(directory, _use_new_zipfile_serialization=False),
    "never run": replace_with_pickled_code,
    "config.json calls for": lambda directory: edit_config(directory, num_key_value_heads=2),
    "which the weights lack": lambda directory: edit_config(directory, num_hidden_layers=3),
    "the weights hold more": lambda directory: edit_config(directory, num_hidden_layers=1),
    "_proj.weight of shape": lambda directory: edit_config(directory, intermediate_size=65),
    "has no tokenizer": lambda directory: (directory / "tokenizer.json").unlink(),
    "Cannot read": lambda directory: (directory / "config.json").write_text("[" * 100000),
    'index.json has no "metadata"': lambda directory: (
        shutil.copy(directory / WEIGHTS, directory / "shard.safetensors"),
        replace_with_index(directory, "shard.safetensors"),
    ),
    "down_proj.weight of shape": lambda directory: rewrite_weights(
        directory, lambda old: {n: t.T.contiguous() if "down_proj" in n else t for n, t in old.items()}
    ),
    "tensor lm_head.weight": lambda directory: rewrite_weights(
        directory, lambda old: {n: t for n, t in old.items() if "lm_head" not in n}
    ),
    "k_proj.bias": lambda directory: edit_config(directory, attention_bias=True),
    "config.json: KeyError: 'swish2'": lambda directory: edit_config(directory, hidden_act="swish2"),
    "rms_norm_eps": lambda directory: edit_config(directory, rms_norm_eps="small"),
    "config.json: KeyError": lambda directory: edit_config(
        directory, rope_parameters={"rope_type": "novel", "rope_theta": 1e4}
    ),
    "config.json: AssertionError": lambda directory: edit_config(directory, pad_token_id=VOCAB_SIZE),
    "generation_config.json": lambda directory: edit_json(directory / "generation_config.json", max_new_tokens=-1),
    "tokenizer.json: ": lambda directory: os.truncate(directory / "tokenizer.json", 500),
    "adapter": lambda directory: (directory / "config.json").rename(directory / "adapter_config.json"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_get_status_2_and_name_the_cause(source, student, text, tmp_path, message):
    FAULTS[message](source)
    runs = [
        (convert_command, {"model": source, "kv_heads": 1}),
        (distill_command, {"teacher": source, "student": student, "steps": 1}),
        (eval_command, {"teacher": source, "max_tokens": 50}),
    ]
    if message != "has no tokenizer":
        runs.append((convert_command, {"model": source, "kv_heads": 1, "method": "mean"}))
    for command, options in runs:
        result = CliRunner().invoke(command, format_flags(data=text, **options))
        assert result.exit_code == 2 and message in result.stderr, (command.name, result.output, result.exception)
    assert list(tmp_path.iterdir()) == [source]


def test_an_offline_machine_gets_its_own_message(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    argv = build_argv("convert", model="some/model", kv_heads=1)
    result = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "cannot be reached" in result.stderr


@pytest.mark.parametrize(("error", "message"), [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "spelling")])
def test_gated_and_mistyped_names_get_their_own_messages(monkeypatch, error, message):
    import huggingface_hub

    def raise_error(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    result = CliRunner().invoke(convert_command, format_flags(model="some/model", kv_heads=1))
    assert result.exit_code == 2 and message in result.stderr


def test_tied_weight_that_is_stored_only_as_the_head_serves_as_the_embedding(tmp_path, text):
    clean = save_model(build_llama(tie_word_embeddings=True), tmp_path / "clean")
    variant = shutil.copytree(clean, tmp_path / "variant")
    rewrite_weights(variant, lambda old: {name.replace("model.embed_tokens", "lm_head"): old[name] for name in old})
    logits = []
    for model in (clean, variant):
        student = convert(model=model, kv_heads=2, data=text, tokens=1024).output
        result = distill(teacher=model, student=student, data=text, steps=4, batch_size=4)
        assert result.best_step
        logits.append(compute_logits(load_model(result.output)))
    assert torch.equal(*logits)
