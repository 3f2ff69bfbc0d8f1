"""Reduce the memory of training."""

import torch

from mqa_core.modeling.forward import enable_activation_checkpointing
from mqa_core.modeling.loading import Model
from mqa_core.reporting import logger
from mqa_core.runtime.device import get_free_memory

# A CPU's matrix products reach full speed at this size, so a larger micro-batch would only use more memory.
_CPU_MICRO_BATCH_TOKENS = 512


def move_beside_teacher(student: Model, teacher: Model) -> None:
    """Move `student` to the teacher's device one weight at a time, and share the frozen ones that are equal."""
    teacher_weights = dict(teacher.named_parameters())
    for name, weight in student.named_parameters():
        weight.data = weight.data.to(teacher.device)
        teacher_weight = teacher_weights.get(name.replace(".base_layer.", "."))
        if not weight.requires_grad and teacher_weight is not None and torch.equal(weight, teacher_weight):
            weight.data = teacher_weight.data
    student.to(teacher.device)


def plan_micro_batches(student: Model, device: torch.device, batch_size: int, seq_len: int, shard_count: int) -> int:
    """Return the windows per micro-batch. Recomputing activations takes a third more time, so it is the last resort."""
    config, is_cpu = student.config.get_text_config(), device.type == "cpu"
    score_values = config.num_attention_heads * seq_len // 2 if is_cpu else 0
    mlp_size = getattr(config, "intermediate_size", 4 * config.hidden_size) * getattr(config, "num_experts_per_tok", 1)
    values_per_token = config.num_hidden_layers * (16 * config.hidden_size + 4 * mlp_size + score_values)
    window_bytes = 1.25 * seq_len * values_per_token * student.dtype.itemsize
    state_bytes = sum(
        (4 * weight.requires_grad + (weight.device.type != device.type)) * weight.nbytes
        for weight in student.parameters()
    )
    capacity = int((get_free_memory(device) - state_bytes / shard_count) / window_bytes)
    if capacity < 1:
        logger.info("Activations would not fit in memory, so they are recomputed.")
        enable_activation_checkpointing(student)
    limit = max(1, min(capacity, _CPU_MICRO_BATCH_TOKENS // seq_len) if is_cpu else capacity)
    return max(size for size in range(1, min(batch_size, limit) + 1) if batch_size % size == 0)
