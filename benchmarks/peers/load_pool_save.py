"""The usual way to mean-pool a Llama: load_pool_save.py MODEL KV_HEADS OUTPUT"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

source, kv_heads, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
for layer in model.model.layers:
    for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj):
        heads = projection.weight.unflatten(0, (kv_heads, -1, model.config.head_dim))
        projection.weight.data = heads.mean(1).flatten(0, 1)
model.config.num_key_value_heads = kv_heads
model.save_pretrained(output)
AutoTokenizer.from_pretrained(source).save_pretrained(output)
