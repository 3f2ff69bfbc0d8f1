"""A plain training loop on Liger's kernels and fused loss: liger_loop.py DTYPE TEACHER STUDENT BATCHES_FILE..."""

import json
import sys
import time

import torch
from liger_kernel.transformers import LigerFusedLinearJSD, apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM

WARMUP_STEPS = 3

apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
dtype = getattr(torch, sys.argv[1])
teacher, student = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype).cuda() for name in sys.argv[2:4])
teacher.requires_grad_(False)
optimizer, compute_loss = torch.optim.AdamW(student.parameters(), 1e-5, fused=True), LigerFusedLinearJSD(jsd_beta=0.0)
rates = []
for path in sys.argv[4:]:
    batches, end_times = torch.load(path)[..., :-1], []
    for ids in batches.cuda():
        hidden, teacher_hidden = (
            model.model(ids, use_cache=False).last_hidden_state.flatten(0, 1) for model in (student, teacher)
        )
        loss = compute_loss(hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight, None)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        end_times.append(time.perf_counter())
    rates.append(batches[WARMUP_STEPS:].numel() / (end_times[-1] - end_times[WARMUP_STEPS - 1]))
print("\n" + json.dumps({"tokens_per_second": rates}))
