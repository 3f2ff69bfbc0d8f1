# SmolLM2-135M-Instruct from 3 KV heads to 1. Give mqa-distill a chat log, or a log of prompts, with --data.
# Run: yes. docs/chat.md has the result.
convert:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  kv_heads: 1
distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  kv_heads: 1
  steps: 192
  on_policy_fraction: 0.75
eval:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  student: [SmolLM2-135M-Instruct-kv1, SmolLM2-135M-Instruct-kv1-distilled]
