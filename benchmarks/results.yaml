# The current measurements. After an edit, run benchmarks/render_tables.py. Each page gives its tables' methods.
environments:
  - &zen3 {machine: "AMD EPYC, Zen 3", commit: e324ec3, python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
  - &zen5 {machine: "AMD EPYC, Zen 5", commit: before d3ae3a1, torch: "2.13", transformers: "5.27"}
  - &zen3_chat {machine: "AMD EPYC, Zen 3", commit: "8451701", python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
  - &zen3_families {machine: "AMD EPYC, Zen 3", commit: "b5c2685", python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
  - &zen3_ablation {machine: "AMD EPYC, Zen 3", commit: "e56d5bf", python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
  - &zen3_default {machine: "AMD EPYC, Zen 3", commit: "97d67f3", python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
tables:
  ablation:
    environment: *zen3_ablation
    columns: [Layerwise fit, Drift, Held-out KL]
    rows:
      - [All stages, "0.883", "0.595"]
      - ["Without `refit_output`", "0.893", "0.599"]
      - ["Without `tune_query_key`", "0.917", "0.608"]
      - ["Without `tune_attention`", "0.900", "0.600"]
      - ["Without `repair_sinks`", "0.897", "0.605"]
      - [All stages and the default distances, "0.918", "0.608"]
  end_to_end:
    environment: {machine: "AMD EPYC, Zen 3", commit: 2fe1c90, python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
    columns: [Default fit, Drift, Retrieval loss]
    rows:
      - [Before end-to-end tuning, "0.67", "4.59"]
      - ["After it, with the learned scales removed", "0.57", "4.00"]
      - [After it, "0.53", "3.74"]
  float32_distillation:
    environment: *zen3_ablation
    columns: [Trainer, Tokens/s, GiB]
    rows:
      - ["`mqa-distill`", "84", "5.2"]
      - ["TRL 1.21 `GKDTrainer`, forward KL", "74", "6.4"]
  large_model:  # 4 x 256 is from d75d2be, and 2 x 256 from dceb13f with the distances of the ablation.
    environment: {machine: "AMD EPYC, Zen 3", commit: d4dca53, python: 3.15.1, torch: 2.16.0, transformers: 5.27.1}
    columns: [SmolLM2-1.7B, Cache, "Drift, WikiText-2 / C4", Retrieval, Retrieval loss]
    rows:
      - ["The original, 32 KV heads of 64", 100%, "", 98%, "0.33"]
      - ["4 heads of 256", 50%, 0.26 / 0.14, 98%, "0.29"]
      - ["4 heads of 128", 25%, 1.09 / 0.63, 90%, "0.81"]
      - ["2 heads of 256", 25%, 0.68 / 0.38, 96%, "0.34"]
  t5:
    environment: *zen3_families
    columns: [Model, KV heads, "Drift of `fit`", "Drift of `mean`", "Retrieval: original, `fit`, `mean`"]
    rows:
      - [t5-small, 8 to 2, "0.52", "3.59", "72%, 53%, 0%"]
      - [t5-small, 8 to 1, "0.86", "4.74", "72%, 36%, 0%"]
      - [flan-t5-small, 6 to 2, "0.14", "1.97", "31%, 25%, 0%"]
  qk_norms:
    environment: *zen3_families
    columns: [Twin, "Copied, before and after", KL, "KL with the plain merge"]
    rows:
      - [Llama, "99%, 79%", "0.023", "0.023"]
      - [Qwen3, "100%, 85%", "0.038", "0.044"]
      - [OLMo 2, "34%, 17%", "0.017", "0.028"]
  quality:
    environment: *zen3_default  # The head of 128 and the distillation are from zen3.
    columns: [SmolLM2-135M, Cache, "Drift, WikiText-2 / C4", Retrieval, Retrieval loss]
    rows:
      - ["The original, 3 KV heads of 64", 100%, "", 80%, "1.11"]
      - ["1 head of 128, at `--tokens 8192` without end-to-end tuning", 67%, 0.16 / 0.09, 74%, "1.22"]
      - ["1 head of 64, at the defaults", 33%, 0.53 / 0.38, 56%, "1.55"]
      - ["The same, without `--data`", 33%, 0.55 / 0.47, 64%, "1.90"]
      - ["1 head of 64, distilled for 512 steps (262,144 tokens)", 33%, 0.45 / 0.30, 76%, "1.42"]
  headline:
    rows_from: quality
    columns: [SmolLM2-135M, Cache, "Drift, WikiText-2 / C4", Retrieval]
  quantized_caches:
    environment: *zen3_chat
    columns: [SmolLM2-135M, Cache, Drift, "Retrieval at 1,024 / 4,096 tokens"]
    rows:
      - [The original, 100%, "", 56% / 33%]
      - [With a 4-bit cache, 28%, "0.03", 50% / 21%]
      - [Converted to 1 KV head, 33%, "0.52", 47% / 14%]
      - [Both, 9%, "0.58", 42% / 7%]
  quantization_kl:
    environment: *zen3_chat
    columns: [KL added by, 4-bit cache, 4-bit weights, Both]
    rows:
      - [The original, "0.028", "0.239", "0.273"]
      - [Its default conversion, "0.042", "0.231", "0.275"]
  chat:
    environment: *zen3_chat
    columns: [SmolLM2-135M-Instruct, Stops, Loops, Minutes on one core]
    rows:
      - [The original, 70%, 8%, ""]
      - [Converted to 1 KV head, 37%, 64%, "36"]
      - [Then distilled for 192 steps, 55%, 29%, "60"]
  on_policy:
    environment: *zen3_chat
    columns: ["`--on-policy-fraction`", Stops, Loops, Held-out KL]
    rows:
      - [The original, 77%, 6%, ""]
      - ["0", 49%, 47%, "0.448"]
      - ["0.5", 64%, 30%, "0.468"]
  long_retrieval:
    environment: *zen3_default  # The distillation is from zen3.
    columns: [SmolLM2-135M, "Retrieval at 4,096 tokens", Retrieval loss]
    rows:
      - [The original, 63%, "1.64"]
      - ["1 head of 64, at the defaults", 38%, "2.83"]
      - ["The same, without `--data`", 38%, "3.39"]
      - ["1 head of 64, distilled for 512 steps", 54%, "2.62"]
  sinks:
    environment: *zen3_default  # SmolLM2-1.7B is from d75d2be.
    columns: [Model, Position, Median, Smallest]
    rows:
      - [SmolLM2-135M, First, "0.99", "0.93"]
      - [SmolLM2-135M, Directly after BOS, "1.02", "0.87"]
      - [SmolLM2-1.7B, First, "1.00", "0.91"]
      - [SmolLM2-1.7B, Directly after BOS, "1.00", "0.78"]
  fitting:
    environment: *zen3_ablation
    columns: [Minutes, GiB, GFLOP/s, Fraction of the matrix-product rate]
    rows:
      - ["20", "1.9", "91", "75%"]
  mean_pooling:
    environment: *zen3_ablation  # The first row is from zen3, on one core.
    columns: [Model, "`mqa-convert --method mean`", "`cp`", "Load, pool and save"]
    rows:
      - ["SmolLM2-135M, 3 to 1", "1.0 s, 0.11 GiB", 0.13 s, "7.9 s, 1.1 GiB"]
      - ["SmolLM2-1.7B, 32 to 8", "4.0 s, 0.13 GiB", 4.5 s, "14 s, 4.2 GiB"]
  distillation:
    environment: *zen5
    columns: [Trainer, Tokens/s, GiB]
    rows:
      - ["`mqa-distill`", "315", "3.1"]
      - ["TRL 1.21 `GKDTrainer`, forward KL", "132", "6.6"]
  evaluation:
    environment: *zen3_chat
    columns: [Program, Seconds, GiB]
    rows:
      - ["`mqa-eval`, both models", "89", "1.9"]
      - ["lm-evaluation-harness, two runs", "133", "1.8"]
  evaluation_checks:
    environment: *zen5  # The last row is from zen3_chat, with llama.cpp 3c585b3.
    columns: [Check, Reference, "`mqa-eval`"]
    rows:
      - ["GPT-2 perplexity on WikiText-2 test, window and stride 1,024, rows joined as in the guide", "29.94, as published", "29.94"]
      - ["SmolLM2-135M word perplexity, beside lm-evaluation-harness 0.4.13", "46.28", "46.27"]
      - [The same for a conversion of it to one KV head, "98.89", "98.95"]
      - ["SmolLM2-135M perplexity with a plain and a `q4_0` cache, beside llama.cpp", 12.43 and 12.78, 12.40 and 12.66]
  decoding:
    environment: *zen5
    columns: [KV heads, Cache per token, "Largest batch at 1,024 tokens in 24 GiB", "Decoding speed-up: context 128, batch 1", "128, 4", "1,024, 1", "1,024, 4"]
    rows:
      - ["32", 192 KiB, "110", about 5 tokens/s, "21", "4", "10"]
      - ["8", 48 KiB, "449", within noise, 1.08x, 1.09x, 1.17x]
      - ["1", 6 KiB, "3,613", within noise, 1.16x, 1.15x, 1.26x]
  back_ends:
    environment: *zen5
    columns: ["`--attention`", "`--cache`", Speed-up]
    rows:
      - ["`sdpa`", "`static`", 1.38x]
      - ["`sdpa`", "`dynamic`", 1.05x]
      - ["`eager`", "`dynamic`", "0.96x, within noise. Eager attention copies the KV heads to every query head."]
  engines:
    environment: *zen3_families  # With llama.cpp 3c585b3. The first row is from zen3, and the harness's from zen5.
    columns: [Check, Result]
    rows:
      - ["llama.cpp perplexity with `--head-dim 128`, in float32, on the second halves of four 512-token WikiText-2 windows", "18.55. `mqa-eval` gives 18.54."]
      - ["The same with a head of 64, in bfloat16", "26.06, and 33.53 at Q4_0. `mqa-eval` gives 25.97."]
      - ["The same for SmolLM2-1.7B with 4 heads of 256, in float16, on two windows", "10.356, as in transformers"]
      - ["llama.cpp decoding at Q4_0 and context 2,048, on one core", "6.9 tokens/s before conversion, 7.6 after"]
      - [lm-evaluation-harness, "[Agrees with `mqa-eval`](evaluation.md#checks-against-others)"]
      - ["vLLM, in float32, with a head of 64 and of 128", "The log-probabilities of 38 tokens are within 0.00001 of transformers'"]
      - ["A PEFT 0.22 LoRA step, and a QLoRA step", Each lowers the loss]
      - [An ms-swift 4.6 step, Runs]
      - ["8-bit GPTQ through llm-compressor 0.16, on the converted Llama twin of `benchmarks/qk_norms.py`", "The loss on a test passage stays at 3.341"]
      - [FlashAttention, Not run]
