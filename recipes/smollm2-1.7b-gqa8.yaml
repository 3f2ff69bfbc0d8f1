# SmolLM2-1.7B from 32 KV heads to 8. Add --data to use text of your own.
# Run: the conversion and 30 steps, on two CPU cores, with C4 text. All 2,000 steps need a GPU.
convert:
  model: HuggingFaceTB/SmolLM2-1.7B
  kv_heads: 8
distill:
  teacher: HuggingFaceTB/SmolLM2-1.7B
  kv_heads: 8
  steps: 2000
eval:
  teacher: HuggingFaceTB/SmolLM2-1.7B
  student: [SmolLM2-1.7B-kv8, SmolLM2-1.7B-kv8-distilled]
