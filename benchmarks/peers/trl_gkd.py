"""TRL's GKDTrainer on forward KL: trl_gkd.py DTYPE TEACHER STUDENT BATCHES_FILE..."""

import gc
import json
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.experimental.gkd import GKDConfig, GKDTrainer

WARMUP_STEPS = 3


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    ids = torch.tensor([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), "prompts": ids[:, :1]}


def measure_rate(batches: torch.Tensor, directory: str) -> float:
    dtype = getattr(torch, sys.argv[1])
    teacher, student = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in sys.argv[2:4])
    settings = GKDConfig(
        directory,
        lmbda=0.0,
        beta=0.0,
        temperature=1.0,
        max_steps=len(batches),
        per_device_train_batch_size=batches.shape[1],
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows, timer = Dataset.from_dict({"input_ids": batches.flatten(0, 1).tolist()}), StepTimer()
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
    tokenizer.pad_token = tokenizer.eos_token
    # A batch that does not fit is split, which is faster than recomputing activations.
    for micro_batch_count in (1, 2, 4, 8):
        settings.gradient_accumulation_steps = micro_batch_count
        settings.per_device_train_batch_size = batches.shape[1] // micro_batch_count
        with suppress(torch.OutOfMemoryError):
            timer.ends.clear()
            GKDTrainer(student, teacher, settings, collate, rows, processing_class=tokenizer, callbacks=[timer]).train()
            break
        student.zero_grad()
        gc.collect()
    return batches[WARMUP_STEPS:, :, 1:].numel() / (timer.ends[-1] - timer.ends[WARMUP_STEPS - 1])


rates = []
for path in sys.argv[4:]:
    with tempfile.TemporaryDirectory() as output_directory:
        rates.append(measure_rate(torch.load(path), output_directory))
    gc.collect()
print("\n" + json.dumps({"tokens_per_second": rates}))
