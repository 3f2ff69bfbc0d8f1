import json

import pytest
from click.testing import CliRunner

from helpers.models import HEAD_DIM, build_llama, load_model
from helpers.processes import format_flags
from mqa_convert import convert
from mqa_convert.cli import main
from mqa_core import InputError

LLAMA_7B = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}


def write_config(directory, **config):
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(("batch", "gib"), [(1, 16), (8, 128)])
def test_cache_size(tmp_path, batch, gib):
    plan = convert(model=write_config(tmp_path, **LLAMA_7B), dry_run=True, context=32768, batch_size=batch)
    assert (plan.source.kind, plan.source.cache_bytes) == ("MHA", gib * 2**30)
    assert [(t.kv_heads, t.kind) for t in plan.targets] == [(16, "GQA"), (8, "GQA"), (4, "GQA"), (2, "GQA"), (1, "MQA")]
    eight, two = plan.targets[1], plan.targets[3]
    assert (eight.cache_bytes, eight.tensor_parallel_sizes, eight.limits) == (gib * 2**28, [1, 2, 4, 8], [])
    assert two.limits == ["tensor parallelism of 4, 8 replicates KV heads"]


def test_plan_agrees_with_the_real_models(teacher, student):
    (target,) = convert(model=teacher, kv_heads=2, dry_run=True, cache_dtype="fp8").targets
    assert target.parameters_saved == load_model(teacher).num_parameters() - load_model(student).num_parameters()
    assert target.cache_bytes_per_token == 2 * 2 * 2 * HEAD_DIM


def test_command_prints_a_table_or_json_and_writes_nothing(teacher, tmp_path):
    argv = format_flags(model=teacher, dry_run=True)
    assert "is MHA" in CliRunner().invoke(main, argv).stdout
    assert json.loads(CliRunner().invoke(main, [*argv, "--json"]).stdout)["source"]["kv_heads"] == 6
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "kv_heads", "message"),
    [
        (LLAMA_7B, 5, "Valid counts: 16, 8, 4, 2, 1"),
        (LLAMA_7B, 32, "already has 32"),
        (LLAMA_7B | {"num_key_value_heads": 1}, 1, "nothing to convert"),
        (LLAMA_7B | {"num_key_value_heads": 5}, 1, "do not divide"),
        (LLAMA_7B | {"hidden_size": "wide"}, 1, "hidden_size"),
        (LLAMA_7B | {"quantization_config": {"bits": 4}}, 1, "quantize after"),
        ({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12}, 4, "Valid counts: 1."),
        ({"model_type": "gpt2"}, 1, "n_embd"),
        ({"model_type": "bart"}, 1, "encoder-decoder"),
        ({"model_type": "bloom"}, 1, "ALiBi"),
        ({"model_type": "falcon", "alibi": True}, 1, "ALiBi"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, 1, "latent attention"),
        ({"model_type": "novel", "auto_map": {"AutoModel": "a.B"}}, 1, "remote code"),
        ({"model_type": "opt", "do_layer_norm_before": False}, 1, "post-norm"),
        ({"model_type": "mamba"}, 1, "not supported"),
    ],
)
def test_refused_from_the_config_alone(tmp_path, config, kv_heads, message):
    result = CliRunner().invoke(main, format_flags(model=write_config(tmp_path, **config), kv_heads=kv_heads))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_cache_total_counts_sliding_windows(tmp_path):
    text_config = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    plan = convert(model=write_config(tmp_path, model_type="gemma3", text_config=text_config), dry_run=True)
    assert plan.source.cache_bytes == 2 * 4 * 256 * 2 * (5 * 131072 + 29 * 1024)  # Gemma 3 4B: 2.6 GiB.


SMOLLM2 = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 32, "num_hidden_layers": 24}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMOLLM2, {"cache_fraction": 0.25}, (2, 256)),
        (SMOLLM2, {"cache_fraction": 0.7}, (4, 256)),
        (SMOLLM2, {"cache_fraction": 0.07}, (1, 128)),
        (SMOLLM2 | {"hidden_size": 4096}, {"cache_fraction": 0.25}, (4, 256)),
        (SMOLLM2, {"cache_fraction": 0.04}, (1, 64)),
        (SMOLLM2, {"cache_fraction": 0.25, "head_dim": 128}, (4, 128)),
        (SMOLLM2, {"cache_fraction": 0.25, "method": "mean"}, (8, 64)),
        (SMOLLM2 | {"model_type": "qwen2"}, {"cache_fraction": 0.25}, (8, 64)),
        (SMOLLM2, {"kv_heads": 8}, (8, 64)),
    ],
)
def test_selected_layout(tmp_path, config, options, expected):
    (target,) = convert(model=write_config(tmp_path, **config), dry_run=True, **options).targets
    assert (target.kv_heads, target.head_dim) == expected


def test_dry_run_lists_wide_layouts_with_their_costs(teacher):
    plan = convert(model=teacher, dry_run=True)
    layouts = [(target.kv_heads, target.head_dim, target.attention_flops_ratio) for target in plan.wide_targets]
    assert layouts == [(2, 16, 2), (1, 16, 2), (1, 32, 4)]
    wide = build_llama(num_key_value_heads=2, head_dim=16)
    assert plan.wide_targets[0].parameters_saved == load_model(teacher).num_parameters() - wide.num_parameters()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "qwen2"}, {}, "do not all serve qwen2"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, {}, "yarn RoPE"),
        ({}, {"method": "mean"}, "mean keeps the head size"),
        ({}, {"head_dim": 96}, "multiple of the model's 64"),
        ({}, {"head_dim": 512}, "at most 256"),
        ({}, {"kv_heads": 16}, "would not shrink.*Valid counts: 8, 4, 2, 1"),
        ({}, {"cache_fraction": 0.5}, "either --kv-heads or --cache-fraction"),
        ({}, {"kv_heads": None, "cache_fraction": 0.01}, "below 0.0625"),
    ],
)
def test_impossible_layout_is_refused(tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        convert(model=write_config(tmp_path, **SMOLLM2 | changes), **{"kv_heads": 4, "head_dim": 128} | options)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_type": "starcoder2", "hidden_act": "gelu_pytorch_tanh"}, []),
        (
            {"model_type": "starcoder2", "hidden_act": "relu"},
            ["for starcoder2, llama.cpp silently runs any other activation as GELU"],
        ),
        ({"model_type": "olmo"}, ["for olmo, SGLang ignores the KV-head count"]),
    ],
)
def test_engine_limits_follow_the_class_and_its_settings(settings, expected, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes | settings))
    assert convert(model=tmp_path, kv_heads=8, dry_run=True).targets[0].limits == expected
