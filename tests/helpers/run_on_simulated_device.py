"""Check all commands on the simulated device: run_on_simulated_device.py TEACHER STUDENT TEXT"""

import sys

import pytest
import torch
from simulated_device import NAME, counts, register_device

from mqa_convert import convert
from mqa_distill import distill
from mqa_eval import evaluate

teacher, student, text = sys.argv[1:]
register_device()
with pytest.raises(RuntimeError, match="two devices"):
    torch.ones(2, device=NAME) + torch.ones(2)

fitted = convert(model=teacher, kv_heads=2, data=text, tokens=1024, device=NAME).output
options = {"teacher": teacher, "data": text, "seq_len": 32, "dtype": "float32"}
on_device, on_cpu = (
    evaluate(student=[fitted, student], max_tokens=256, retrieval_facts=1, device=device, **options).results
    for device in (NAME, "cpu")
)
assert on_device[0].mean_kl == pytest.approx(on_cpu[0].mean_kl, rel=1e-3)
assert on_device[0].mean_kl < on_device[1].mean_kl

synchronization_counts = []
for step_count in (2, 4):
    counts.clear()
    distill(student=student, steps=step_count, output=f"steps-{step_count}", device=NAME, **options)
    synchronization_counts.append(counts["synchronizations"])
# Two each for the loss and gradient norm, the stop request, and transformers' checks of the position ids.
assert 0 < synchronization_counts[1] - synchronization_counts[0] <= 2 * 6
