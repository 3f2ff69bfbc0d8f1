import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from helpers.models import HEAD_DIM, HEADS, build_llama, compute_logits, load_model, load_tensors, save_model
from helpers.text import CHAT_TEMPLATE
from mqa_convert import convert


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("before", "after"), [(6, 3), (6, 1), (2, 1)])
def test_pools_adjacent_heads_and_copies_the_rest(tmp_path, dtype, before, after):
    model = build_llama(attention_bias=True, num_key_value_heads=before).to(dtype)
    source = save_model(model, tmp_path / "m", max_shard_size="40KB")
    output = convert(model=source, kv_heads=after, method="mean").output
    old, new = load_tensors(source), load_tensors(output)
    assert old.keys() == new.keys()
    for name, tensor in old.items():
        if "k_proj" in name or "v_proj" in name:
            tensor = tensor.float().unflatten(0, (after, -1, HEAD_DIM)).mean(1).flatten(0, 1).to(dtype)
            torch.testing.assert_close(new[name], tensor)
        else:
            assert new[name].dtype == dtype and torch.equal(new[name], tensor)
    index = json.loads((output / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in new.values())
    assert load_model(output).dtype == dtype


def test_only_companion_files_are_copied(source):
    (source / "secrets.env").write_text("TOKEN=1")
    output = convert(model=source, kv_heads=1, method="mean").output
    assert output.name == "source-kv1" and not (output / "secrets.env").exists()
    assert (output / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()
    assert AutoTokenizer.from_pretrained(output).chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("options", ["dry_run=True", "method='mean'"])
def test_dry_run_and_mean_do_not_import_torch(teacher, options):
    program = (
        "import sys, mqa_convert.cli, mqa_distill.cli, mqa_eval.cli\n"
        f"mqa_convert.convert(model={str(teacher)!r}, kv_heads=1, {options})\n"
        "print(*{'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_pooled_model_equals_the_source_with_each_head_replaced_by_its_group_mean(teacher, student):
    model = load_model(teacher)
    for layer in model.model.layers:
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            groups = projection.weight.view(2, HEADS // 2, -1)
            groups.copy_(groups.mean(1, keepdim=True))
    torch.testing.assert_close(compute_logits(load_model(student)), compute_logits(model), atol=1e-4, rtol=0)
