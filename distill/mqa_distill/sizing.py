"""Choose the settings that the user left open, from the device, the time budget or an interrupted run."""

from dataclasses import replace
from typing import Any

import torch

from mqa_core.architectures.sizes import WeightCounts, select_trained_scope
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.runtime.device import get_total_memory
from mqa_distill.options import DEFAULT_SEQ_LEN, DistillOptions

_LARGE_GPU_BYTES = 2**35
_LARGE_GPU_SEQ_LEN, _LARGE_GPU_STEP_TOKENS, _GPU_STEP_TOKENS = 2048, 8192, 4096
# Compiling takes under a minute and saves about a third, so it pays in a run of a few minutes on a fast GPU.
_MIN_COMPILED_OPERATIONS, _MIN_COMPILED_MINUTES = 5e16, 4
# The rest of a time budget goes to validation and saves, and to generation if the models write the text.
_TRAINING_TIME_FRACTION, _SAMPLED_TRAINING_TIME_FRACTION = 0.85, 0.65


def adopt_saved_settings(options: DistillOptions, saved: dict[str, Any]) -> DistillOptions:
    """A resumed run keeps what was chosen for it, even on another machine."""
    chosen = {name: saved[name] for name in ("seq_len", "train") if getattr(options, name) is None}
    if options.batch_size is None:
        chosen["batch_size"] = max(1, saved["batch_size"] // options.grad_accum)
    return replace(options, **chosen | ({"steps": saved["steps"]} if options.minutes else {}))


def _is_large_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and get_total_memory(device) >= _LARGE_GPU_BYTES


def get_default_seq_len(device: torch.device, has_corpus: bool) -> int:
    """Sampled text stays short, since the cost of a sample grows with the square of its length."""
    return _LARGE_GPU_SEQ_LEN if has_corpus and _is_large_gpu(device) else DEFAULT_SEQ_LEN


def get_default_batch_size(device: torch.device, seq_len: int) -> int:
    if device.type == "cpu":
        return 1
    return min(8, max(1, (_LARGE_GPU_STEP_TOKENS if _is_large_gpu(device) else _GPU_STEP_TOKENS) // seq_len))


def resolve_trained_scope(
    options: DistillOptions, teacher_count: int, student: Checkpoint, dtype: torch.dtype, memory_bytes: int
) -> DistillOptions:
    counts = WeightCounts.from_architecture(student.architecture)
    return replace(
        options, train=options.train or select_trained_scope(teacher_count, counts, dtype.itemsize, memory_bytes)
    )


def should_compile(options: DistillOptions, device: torch.device, student: Checkpoint) -> bool:
    if options.compile != "auto" or device.type != "cuda":
        return options.compile == "always"
    if not options.steps:
        return (options.minutes or 0) >= _MIN_COMPILED_MINUTES
    token_count = options.steps * options.grad_accum * (options.batch_size or 1) * (options.seq_len or 1)
    return 8 * WeightCounts.from_architecture(student.architecture).active * token_count >= _MIN_COMPILED_OPERATIONS


def count_affordable_steps(
    options: DistillOptions, elapsed_seconds: float, step_seconds: float, is_generating: bool
) -> int:
    assert options.minutes
    fraction = _SAMPLED_TRAINING_TIME_FRACTION if is_generating else _TRAINING_TIME_FRACTION
    step_count = max(1, int(fraction * (60 * options.minutes - elapsed_seconds) / step_seconds))
    return min(step_count, options.steps or step_count)
