# All three commands in a few minutes. It shows that they work, not how well.
# Run: yes.
convert:
  model: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
  tokens: 1024
distill:
  teacher: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
  steps: 10
  seq_len: 64
eval:
  teacher: HuggingFaceTB/SmolLM2-135M
  student: [SmolLM2-135M-kv1, SmolLM2-135M-kv1-distilled]
  seq_len: 64
  max_tokens: 512
