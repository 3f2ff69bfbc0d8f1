# The least memory: adapters on the queries alone, merged into an ordinary checkpoint at the end.
# Run: converting and distilling, at a sixth of the default rate.
convert:
  model: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
distill:
  teacher: HuggingFaceTB/SmolLM2-135M
  kv_heads: 1
  train: lora
  lora_target: query
  steps: 128
eval:
  teacher: HuggingFaceTB/SmolLM2-135M
  student: [SmolLM2-135M-kv1, SmolLM2-135M-kv1-distilled]
