"""Rough time, memory and disk of each step at its defaults, from the config alone."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import psutil

from mqa_convert.options import DEFAULT_TOKENS, MAX_DEFAULT_TOKENS
from mqa_core.architectures.sizes import (
    WeightCounts,
    estimate_training_disk,
    estimate_training_memory,
    select_trained_scope,
)
from mqa_core.architectures.spec import Architecture

# The cost of a fit, in forward passes over its tokens, and the probes and validation as a number of tokens.
_LAYER_PASS_COUNT, _STUDENT_ATTENTION_PASS_COUNT, _LM_HEAD_PASS_COUNT, FIXED_TOKENS = 9, 20, 6, 4096
_DISTILL_STEPS, _EVAL_TOKENS = 2000, 24576
_RUNTIME_BYTES = 2**30  # Python, the libraries and one batch.


class _Machine(NamedTuple):
    name: str
    operation_rate: float  # What the commands sustain, per second.
    memory_bytes: int
    itemsize: int
    fit_tokens: int
    step_tokens: int


@dataclass(frozen=True)
class Estimate:
    step: str
    machine: str
    tokens: int
    seconds: float
    memory_bytes: int
    disk_bytes: int


def count_fit_passes(source: Architecture, target: Architecture) -> float:
    """Return the cost of a fit per token, in forward passes through the layers of `source`."""
    teacher, student = map(WeightCounts.from_architecture, (source, target))
    other_cost = _STUDENT_ATTENTION_PASS_COUNT * student.attention + _LM_HEAD_PASS_COUNT * teacher.lm_head
    return _LAYER_PASS_COUNT + other_cost / (teacher.active - teacher.lm_head)


def estimate_fit_disk(target: Architecture, hidden_state_bytes: int, itemsize: int) -> int:
    """The hidden states around one layer, and each layer's sensitivity, fitted and final weights and Adam state."""
    attention_bytes = sum(map(math.prod, target.projection_shapes.values())) * itemsize
    return 9 * hidden_state_bytes + len(target.converted_layer_indices) * (
        4 * target.hidden_size**2 + 6 * attention_bytes
    )


def _measure_cpu_rate() -> float:
    matrix, times = np.ones((768, 768), np.float32), []
    for _ in range(3):
        start_time = time.perf_counter()
        np.matmul(matrix, matrix)
        times.append(time.perf_counter() - start_time)
    return 2 * len(matrix) ** 3 / min(times)


def _estimate_on_machine(
    source: Architecture, target: Architecture, machine: _Machine, fit_tokens: int
) -> list[Estimate]:
    teacher, student, itemsize = *map(WeightCounts.from_architecture, (source, target)), machine.itemsize
    output_bytes, hidden_state_bytes = 2 * student.total, fit_tokens * source.hidden_size * itemsize
    layer_bytes = itemsize * (teacher.total - teacher.lm_head) // source.block_count
    is_cpu, scope = itemsize == 4, select_trained_scope(teacher.total, student, itemsize, machine.memory_bytes)
    trained, distill_tokens = student.count_trained(scope), _DISTILL_STEPS * machine.step_tokens
    # The name, tokens, operations, memory and disk.
    steps = [
        (
            "mqa-convert",
            fit_tokens,
            2 * (teacher.active - teacher.lm_head) * count_fit_passes(source, target) * (fit_tokens + FIXED_TOKENS),
            (10 * layer_bytes + 2 * hidden_state_bytes if is_cpu else itemsize * teacher.total + 4 * hidden_state_bytes)
            + 2 * itemsize * teacher.lm_head,
            output_bytes + estimate_fit_disk(target, hidden_state_bytes if is_cpu else 0, itemsize),
        ),
        (
            f"mqa-distill --steps {_DISTILL_STEPS} --train {scope}",
            distill_tokens,
            (2 * teacher.active + 4 * student.active + 2 * min(trained, student.active)) * distill_tokens,
            estimate_training_memory(teacher.total, student, scope, itemsize),
            estimate_training_disk(itemsize * trained, output_bytes),
        ),
        (
            "mqa-eval",
            _EVAL_TOKENS,
            2 * (teacher.active + student.active) * _EVAL_TOKENS,
            itemsize * teacher.total,
            _EVAL_TOKENS * source.hidden_size * itemsize,
        ),
    ]
    return [
        Estimate(step, machine.name, tokens, operations / machine.operation_rate, _RUNTIME_BYTES + memory, disk)
        for step, tokens, operations, memory, disk in steps
    ]


def estimate_steps(source: Architecture, target: Architecture, fit_tokens: int | None) -> list[Estimate]:
    """This CPU is timed in float32. The GPU is a nominal one, since finding the real one needs torch."""
    machines = [
        _Machine("this CPU", 0.7 * _measure_cpu_rate(), psutil.virtual_memory().total, 4, DEFAULT_TOKENS, 512),
        _Machine("80 GB GPU", 3e14, 80 * 10**9, 2, MAX_DEFAULT_TOKENS, 8192),
    ]
    return [
        item
        for machine in machines
        for item in _estimate_on_machine(source, target, machine, fit_tokens or machine.fit_tokens)
    ]
