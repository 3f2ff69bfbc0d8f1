# Llama-2-7B from 32 KV heads to 8. The model is gated. Distil it with accelerate/eight-gpus.yaml.
# Run: no.
convert:
  model: meta-llama/Llama-2-7b-hf
  kv_heads: 8
  tokens: 524288
distill:
  teacher: meta-llama/Llama-2-7b-hf
  kv_heads: 8
  data: HuggingFaceFW/fineweb-edu:sample-10BT
  steps: 4000
  batch_size: 2
  seq_len: 4096
eval:
  teacher: meta-llama/Llama-2-7b-hf
  student: [Llama-2-7b-hf-kv8, Llama-2-7b-hf-kv8-distilled]
  data: [wikitext2]
  seq_len: 4096
