"""Wall time of work on a device."""

import time
from collections.abc import Callable

import torch


def _get_synchronized_time(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    start_time = _get_synchronized_time(device)
    function()
    return _get_synchronized_time(device) - start_time


def measure_warm_seconds(function: Callable[[], object], device: torch.device, repeat_count: int = 3) -> float:
    """Return the fastest of `repeat_count` calls, after one that initializes and compiles."""
    function()
    return min(measure_seconds(function, device) for _ in range(repeat_count))
