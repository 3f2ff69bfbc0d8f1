# SmolLM2-135M from 3 KV heads to 1. Add --data to use text of your own.
# Run: these settings for converting and distilling, with C4 text.
convert:
  model: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
distill:
  teacher: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
  steps: 2000
  batch_size: 1
  seq_len: 512
eval:
  teacher: HuggingFaceTB/SmolLM2-135M
  student: [SmolLM2-135M-kv1, SmolLM2-135M-kv1-distilled]
