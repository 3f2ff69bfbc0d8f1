"""Every family, through both methods, distillation and evaluation."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, DynamicCache, StaticCache

from helpers.fit import open_fitted_layers
from helpers.models import (
    HEAD_DIM,
    HEADS,
    INPUT_IDS,
    LLAMA_SIZES,
    build_config,
    build_random_model,
    compute_distance,
    compute_logits,
    load_model,
    load_tensors,
    save_model,
)
from helpers.text import VOCAB_SIZE, build_hf_tokenizer, build_tokenizer
from mqa_convert import convert
from mqa_core.architectures.adapters.__init__ import ADAPTED_MODEL_TYPES
from mqa_core.architectures.families import FAMILIES, MULTIMODAL_TEXT_TYPES
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.architectures.t5 import T5_MODEL_TYPE
from mqa_core.architectures.wide_heads import WIDE_HEAD_MODEL_TYPES
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.screening import is_conventional
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.errors import InputError
from mqa_core.modeling.cache_quantization import CacheFormat, QuantizingCache
from mqa_core.modeling.forward import compute_hidden_states
from mqa_core.modeling.responses import generate_responses
from mqa_distill import distill
from mqa_eval import evaluate

LLAMA = LLAMA_SIZES
PLAIN = {key: value for key, value in LLAMA.items() if key not in ("head_dim", "num_key_value_heads")}
NO_HEAD_DIM = PLAIN | {"num_key_value_heads": HEADS}
GPT = {"n_embd": HEADS * HEAD_DIM, "n_head": HEADS, "n_layer": 2, "n_positions": 128}
WINDOWS = LLAMA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2}
QWEN_EXPERTS = LLAMA | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER_FAMILIES = [name for name in FAMILIES if name != T5_MODEL_TYPE]  # test_t5.py has the other.
QWEN_HYBRID = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
QWEN_HYBRID_EXPERTS = QWEN_EXPERTS | QWEN_HYBRID | {"shared_expert_intermediate_size": 16}
GEMMA4 = WINDOWS | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "global_head_dim": 16,
    "num_global_key_value_heads": 3,
}
LLAMA4 = LLAMA | {
    "num_local_experts": 3,
    "intermediate_size_mlp": 64,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 8,
}
CASES = dict.fromkeys(DECODER_FAMILIES, LLAMA) | {
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4 | {"vocab_size": VOCAB_SIZE}},
    "granitemoehybrid": NO_HEAD_DIM
    | {"layer_types": ["full_attention", "linear_attention"], "num_local_experts": 3, "shared_intermediate_size": 16}
    | {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "lfm2": NO_HEAD_DIM | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8},
    "llama4_text": LLAMA4,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID_EXPERTS,
    "qwen3_next": QWEN_HYBRID_EXPERTS,
    "llama:biases": LLAMA | {"attention_bias": True, "tie_word_embeddings": True},
    "llama:scaled": LLAMA | {"head_dim": 16, "rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0}},
    "apertus": LLAMA | {"rope_parameters": ROPE},
    "cohere:norm": LLAMA | {"use_qk_norm": True},
    "cohere2": WINDOWS,
    "cohere2_moe": WINDOWS | {"num_experts": 3},
    "ernie4_5_moe": NO_HEAD_DIM | {"moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": 16},
    "exaone4": WINDOWS,
    "exaone_moe": WINDOWS | QWEN_EXPERTS,
    "flex_olmo": NO_HEAD_DIM | {"num_experts": 3, "num_experts_per_tok": 2},
    "glm4_moe": LLAMA
    | {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "use_qk_norm": True},
    "granitemoeshared": LLAMA | {"num_local_experts": 3, "shared_intermediate_size": 16},
    "hunyuan_v1_moe": LLAMA | {"num_experts": 3, "moe_topk": 2},
    "minimax_m2": LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "ministral": WINDOWS,
    "vaultgemma": WINDOWS | {"query_pre_attn_scalar": 8},
    "falcon": PLAIN | {"new_decoder_architecture": True, "num_kv_heads": HEADS},
    "falcon:parallel": PLAIN | {"multi_query": False},
    "falcon:sequential": PLAIN | {"multi_query": False, "parallel_attn": False, "bias": True},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 8},
    "gemma3": {
        "text_config": WINDOWS | {"vocab_size": VOCAB_SIZE, "query_pre_attn_scalar": 8},
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gpt2": GPT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": GPT | {"multi_query": False},
    "gpt_neox": PLAIN | {"rotary_pct": 0.5},
    "gpt_neox:sequential": PLAIN | {"rotary_pct": 0.5, "use_parallel_residual": False},
    "gpt_neox:full rotary": PLAIN | {"rotary_pct": 1.0, "use_parallel_residual": False},
    "gpt_neox:relu": PLAIN | {"rotary_pct": 0.5, "hidden_act": "relu"},
    "gpt_oss": WINDOWS | EXPERTS | {"rope_parameters": ROPE},
    "gptj": GPT | {"rotary_dim": 4},
    "granite": LLAMA | {"residual_multiplier": 0.3, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "granitemoe": LLAMA | EXPERTS,
    "mistral": LLAMA | {"sliding_window": 8},
    "mixtral": LLAMA | EXPERTS,
    "olmo:clip": LLAMA | {"clip_qkv": 1.0},
    "olmo3": WINDOWS,
    "olmoe": NO_HEAD_DIM | {"num_experts": 3, "num_experts_per_tok": 2},
    "opt": PLAIN | {"ffn_dim": 64},
    "phi:norm": NO_HEAD_DIM | {"qk_layernorm": True},
    "phimoe": LLAMA | EXPERTS,
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": QWEN_EXPERTS,
    "smollm3": LLAMA | {"no_rope_layers": [1, 0]},
    "stablelm": NO_HEAD_DIM | {"use_qkv_bias": True},
    "stablelm:norm": NO_HEAD_DIM | {"qk_layernorm": True},
}
# Their layers differ from one another, or their config has a null epsilon.
UNSCREENED = (
    *("cohere2_moe", "ernie4_5_moe", "exaone_moe", "gemma4", "gemma4_text", "glm4_moe", "granitemoehybrid", "lfm2"),
    *("llama4_text", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
)
# AutoModelForCausalLM loads only the text model of these.
TEXT_ONLY_CASES = {
    "llama4": VISION | {"image_size": 8, "patch_size": 4, "intermediate_size": 64, "vision_output_dim": 16},
    "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
    "qwen3_5_moe": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48},
}
ONE_HEAD_ONLY = ("gpt2", "opt", "gpt_bigcode", "falcon:sequential")


def iterate_kv_rows(model):
    """Views, as [KV heads, ...], of everything that belongs to a key or a value head."""
    for name, weight in model.named_parameters():
        module = name.split(".")[-2]
        if "vision" in name or (model.config.model_type.startswith("gemma4") and "layers.1." in name):
            continue
        if module in ("k_proj", "v_proj") or (module == "k_norm" and weight.numel() == HEADS * HEAD_DIM):
            yield weight.view(HEADS, -1)
        elif module == "qkv_proj":
            yield from weight.view(3, HEADS, -1)[1:]
        elif module == "c_attn" and model.config.model_type == "gpt2":
            yield from weight.view(-1, 3, HEADS, HEAD_DIM).movedim(0, -1)[1:]
        elif module in ("c_attn", "query_key_value"):
            yield weight.view(HEADS, 3, -1)[:, 1:]


def build_model_with_similar_heads(case, kv_heads, noise):
    model = build_random_model(build_config(case.split(":")[0], **CASES[case]))
    origins = torch.arange(HEADS) // (HEADS // kv_heads) * (HEADS // kv_heads)
    for rows in iterate_kv_rows(model):
        rows.copy_(rows[origins] + noise * rows.std() * torch.randn(rows.shape))
    for name, module in model.named_modules():
        if name.endswith("k_layernorm.norms"):
            for norm, origin in zip(module, origins, strict=True):
                norm.weight.copy_(module[origin].weight)
    return model


def test_every_family_has_a_case():
    cases = {*(case.split(":")[0] for case in CASES), *TEXT_ONLY_CASES, "t5", "mt5"}
    assert cases == {*DECODER_FAMILIES, *ADAPTED_MODEL_TYPES, *MULTIMODAL_TEXT_TYPES}


@pytest.mark.parametrize("case", CASES)
def test_family(case, text, tmp_path):
    # Two groups of three: the group size is odd, and differs from the KV-head count.
    kv_heads = 1 if case in ONE_HEAD_ONLY else 2

    def run_conversion_method(source, method):
        output = tmp_path / f"{source.name}-{method}"
        convert(model=source, kv_heads=kv_heads, method=method, data=text, tokens=1024, dtype="float32", output=output)
        return output

    equal = build_model_with_similar_heads(case, kv_heads, 0)
    source = save_model(equal, tmp_path / "equal")
    # Otherwise mean imports torch, to let transformers judge the checkpoint.
    assert is_conventional(Checkpoint(resolve_model_source(source))) == (case not in UNSCREENED)
    for method in ("mean", "fit"):
        assert (
            compute_distance(compute_logits(load_model(run_conversion_method(source, method))), compute_logits(equal))
            < 2e-4
        )

    similar = build_model_with_similar_heads(case, kv_heads, 0.2)
    source = save_model(similar, tmp_path / "similar")
    mean, fit = run_conversion_method(source, "mean"), run_conversion_method(source, "fit")
    shared = {"teacher": source, "data": text, "seq_len": 64, "dtype": "float32"}
    # In these, pooling changes so little that Adam's noise in the other weights would exceed it.
    scope = "attention" if case in ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next") else "all"
    trained = distill(student=mean, steps=6, batch_size=4, learning_rate=2e-4, train=scope, **shared)
    scores = evaluate(student=[mean, fit, trained.output], max_tokens=1024, retrieval_facts=1, **shared).results
    assert scores[1].mean_kl < scores[0].mean_kl
    assert scores[2].mean_kl < scores[0].mean_kl

    model = load_model(fit)
    cache = DynamicCache(config=model.config)
    compute_hidden_states(model, INPUT_IDS, cache)
    layers = [cache.layers[index] for index in parse_architecture(resolve_model_source(fit)).converted_layer_indices]
    assert {(layer.keys.shape[1], layer.values.shape[1]) for layer in layers} == {(kv_heads, kv_heads)}
    planned = convert(model=source, kv_heads=kv_heads, dry_run=True).targets[0]
    assert planned.cache_bytes_per_token == scores[1].cache_bytes_per_token
    greedy = {"attention_mask": torch.ones(2, 24), "max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    assert torch.equal(*(model.generate(INPUT_IDS, use_cache=cached, **greedy) for cached in (True, False)))
    prompts = [INPUT_IDS[0].tolist(), INPUT_IDS[1, :9].tolist()]
    together, alone = (
        generate_responses(model, build_tokenizer(), batch, [4] * len(batch)) for batch in (prompts, prompts[1:])
    )
    assert together[1] == alone[0]
    quantized = compute_hidden_states(model, INPUT_IDS, QuantizingCache(model.config, CacheFormat(8), False))
    assert 1e-4 < compute_distance(quantized, compute_hidden_states(model, INPUT_IDS)) < 0.2
    before, after = (AutoTokenizer.from_pretrained(directory) for directory in (source, fit))
    assert (after.encode("the naïve cat"), after.eos_token_id) == (before.encode("the naïve cat"), before.eos_token_id)


@pytest.mark.parametrize(
    "model_type", sorted(set(DECODER_FAMILIES) - {"nemotron", "falcon", "gpt_bigcode", "gemma4_text"})
)
def test_config_defaults_equal_those_of_transformers(model_type, tmp_path):
    sizes = {"model_type": model_type, "hidden_size": 160 * 12, "num_attention_heads": 160, "num_hidden_layers": 1}
    sizes["layer_types"] = ["full_attention"]
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    actual, config = parse_architecture(resolve_model_source(tmp_path)), build_config(**sizes)
    assert actual.kv_heads == config.num_key_value_heads
    assert actual.head_dim == (getattr(config, "head_dim", None) or 12)
    assert actual.has_kv_bias == getattr(config, actual.family.bias_key, model_type in ("phi", "qwen2"))
    assert actual.has_tied_embeddings == config.tie_word_embeddings


@pytest.mark.parametrize(
    "case",
    [
        "llama:biases",
        "gemma2",
        "gemma4_text",
        "glm4_moe",
        "gpt_oss",
        "granite",
        "mixtral",
        "gpt2",
        "qwen3_next",
        "stablelm:norm",
    ],
)
def test_fit_reports_the_drift_of_the_written_model(case, tmp_path):
    """So the layer-by-layer pass computes what the whole model does."""
    source = save_model(build_model_with_similar_heads(case, 1, 1.0), tmp_path / "source", bos=True)
    data = tmp_path / "text.txt"
    data.write_text("the cat " * 2000)
    result = convert(model=source, kv_heads=1, data=data, tokens=1024, dtype="float32")
    stream = [0, *build_hf_tokenizer().encode(data.read_text())]
    # Every window of this text is the same, but for its first token.
    windows = [stream[:128], stream[128:256], [0, *stream[128:255]]]
    drifts = [
        float(load_model(result.output)(ids, labels=ids).loss - load_model(source)(ids, labels=ids).loss)
        for ids in torch.tensor(windows)[:, None]
    ]
    assert min(drifts) - 0.01 < result.fit.drift < max(drifts) + 0.01


@pytest.mark.parametrize("model_type", sorted(set(DECODER_FAMILIES) - {"gemma4_text", "granitemoehybrid"}))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sliding_window": 8},
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 3, "sliding_window_pattern": 3},
    ],
    ids=["default", "window", "pattern"],
)
def test_planned_windows_equal_those_of_a_real_cache(model_type, settings, tmp_path):
    sizes = {
        "model_type": model_type,
        "hidden_size": 320,
        "num_attention_heads": 160,
        "num_hidden_layers": 7,
    } | settings
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    layers = DynamicCache(config=build_config(**sizes)).layers or [None] * 7
    layout = parse_architecture(resolve_model_source(tmp_path)).cache_layout
    assert layout.windows == [getattr(layer, "sliding_window", None) for layer in layers]
    assert [count == 0 for count in layout.values_per_token] == [hasattr(layer, "conv_states") for layer in layers]


@pytest.mark.parametrize("case", [case for case in CASES if "sliding_window" in str(CASES[case])])
def test_planned_cache_bytes_equal_those_of_a_filled_cache(case, tmp_path):
    model = build_random_model(build_config(case, **CASES[case]))
    cache = StaticCache(model.config, INPUT_IDS.shape[1])
    compute_hidden_states(model, INPUT_IDS, cache)
    plan = convert(model=save_model(model, tmp_path / "m"), dry_run=True, context=INPUT_IDS.shape[1], batch_size=2)
    assert plan.source.cache_bytes == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("case", [*WIDE_HEAD_MODEL_TYPES, "gemma3", "llama:biases"])
def test_wide_heads(case, text, tmp_path):
    options = {"kv_heads": 1, "data": text, "tokens": 1024, "dtype": "float32"}
    equal = build_model_with_similar_heads(case, 1, 0)
    output = convert(model=save_model(equal, tmp_path / "equal"), head_dim=2 * HEAD_DIM, **options).output
    assert output.name == "equal-kv1-hd16"
    assert compute_distance(compute_logits(load_model(output)), compute_logits(equal)) < 1e-3
    source = save_model(build_model_with_similar_heads(case, 2, 0.1), tmp_path / "different")
    narrow, wide = (convert(model=source, head_dim=size, **options).fit for size in (HEAD_DIM, 2 * HEAD_DIM))
    assert wide.kl < narrow.kl


def test_wide_student_is_distilled_evaluated_and_described(teacher, text):
    convert(model=teacher, cache_fraction=0.7, data=text, tokens=1024)
    result = distill(teacher=teacher, kv_heads=1, head_dim=32, data=text, steps=8, batch_size=4)
    assert result.student == "tiny-kv1-hd32" and result.kl_after < result.kl_before
    evaluation = evaluate(teacher=teacher, student=result.output, data=text, max_tokens=100)
    assert 3 * evaluation.students[0].cache_bytes_per_token == 2 * evaluation.teacher.cache_bytes_per_token
    card = (result.output / "README.md").read_text()
    assert "Head size: 8 before, 32 after" in card and "held-out facts" in card and "--cache-fraction 0.7" in card


def test_draft_layers_are_left_out(tmp_path):
    source = save_model(
        build_random_model(build_config("glm4_moe", **CASES["glm4_moe"] | {"num_hidden_layers": 46})), tmp_path / "glm"
    )
    tensors = load_tensors(source)
    save_file(tensors | {"model.layers.46.self_attn.k_proj.weight": torch.ones(48, 48)}, source / "model.safetensors")
    output = convert(model=source, kv_heads=2, method="mean").output
    assert load_tensors(output).keys() == tensors.keys() and load_model(output).config.num_mtp_layers == 0


@pytest.mark.parametrize("model_type", TEXT_ONLY_CASES)
def test_a_multimodal_checkpoint_keeps_its_vision_model(model_type, text, tmp_path):
    text_config = CASES[f"{model_type}_text"] | {"vocab_size": VOCAB_SIZE, "pad_token_id": 1}
    config = build_config(model_type, text_config=text_config, vision_config=TEXT_ONLY_CASES[model_type])
    source = save_model(AutoModelForImageTextToText.from_config(config), tmp_path / "source")
    convert(model=source, kv_heads=2, data=text, tokens=1024)
    output = distill(teacher=source, kv_heads=2, data=text, steps=2, seq_len=32).output
    model, report = AutoModelForImageTextToText.from_pretrained(output, output_loading_info=True)
    assert not any(report.values()) and model.config.text_config.num_key_value_heads == 2
    before, after = load_tensors(source), load_tensors(output)
    vision_names = [name for name in before if "vis" in name]
    assert vision_names and all(torch.equal(before[name], after[name]) for name in vision_names)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 1}, "share KV caches"),
        ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 8}, "own embeddings"),
        ("gemma4_text", GEMMA4 | {"attention_k_eq_v": False}, "also applies to its global layers"),
        ("granitemoehybrid", NO_HEAD_DIM, "no attention layer"),
    ],
)
def test_a_variant_that_cannot_be_converted_is_refused(model_type, settings, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    with pytest.raises(InputError, match=reason):
        convert(model=tmp_path, kv_heads=1)


@pytest.mark.parametrize("global_kv_heads", [None, 3, HEADS])
@pytest.mark.parametrize("is_resaved", [False, True])
def test_gemma4_global_layers_keep_their_heads(global_kv_heads, is_resaved, tmp_path):
    settings = GEMMA4 | {"model_type": "gemma4_text", "num_global_key_value_heads": global_kv_heads}
    (tmp_path / "config.json").write_text(
        build_config(**settings).to_json_string() if is_resaved else json.dumps(settings)
    )
    target = build_config(**parse_architecture(resolve_model_source(tmp_path)).resize_attention(1).config)
    layers = [(layer.num_key_value_heads, layer.head_dim) for layer in target.per_layer_config]
    assert layers == [(1, HEAD_DIM), (global_kv_heads or HEADS, 16)]


@pytest.mark.parametrize(
    ("activation", "is_parallel", "expected"),
    [("gelu_fast", True, "falcon"), ("relu", True, "phi"), ("gelu", False, "starcoder2"), ("relu2", False, "nemotron")],
)
def test_gpt_neox_gets_a_class_whose_activation_the_engines_keep(activation, is_parallel, expected, tmp_path):
    settings = {"hidden_act": activation, "use_parallel_residual": is_parallel, "rotary_pct": 1.0}
    build_config("gpt_neox", **PLAIN | settings).save_pretrained(tmp_path)
    plan = convert(model=tmp_path, kv_heads=2, dry_run=True)
    assert plan.new_class.lower().startswith(expected) and "silently" not in str(plan.targets[0].limits)


def test_longrope_is_fitted_distilled_and_scored_with_both_sets_of_factors(text, tmp_path):
    def save_variant(name, short_factor):
        rope = {"rope_type": "longrope", "short_factor": short_factor, "long_factor": long_factor}
        config = build_config("llama", **LLAMA, rope_parameters=ROPE | rope | {"original_max_position_embeddings": 127})
        return save_model(build_random_model(config), tmp_path / name)

    long_factor, shared = (
        [9.0, 7.0, 5.0, 3.0],
        {"data": text, "seq_len": 64, "max_tokens": 1024, "retrieval_context": 0},
    )
    source = save_variant("source", [1.0] * 4)
    with open_fitted_layers({"layer_stages": ()}, model=source, kv_heads=2, data=text, tokens=2048) as (context, _):
        assert {batch.first_position for batch in context.calibration.text} == {0, 127}
    student = convert(model=source, kv_heads=2, method="mean").output
    trained = distill(teacher=source, student=student, data=text, seq_len=64, steps=12, learning_rate=1e-3).output
    short, long, *after = evaluate(teacher=source, student=[student, trained], **shared).results
    assert (short.has_long_rope, long.has_long_rope) == (False, True)
    assert after[0].mean_kl < short.mean_kl and after[1].mean_kl < long.mean_kl
    as_served = evaluate(teacher=save_variant("served", long_factor), **shared).results[0]
    assert long.teacher_perplexity == pytest.approx(as_served.teacher_perplexity, rel=1e-4)
    assert short.teacher_perplexity != pytest.approx(as_served.teacher_perplexity, rel=1e-3)
