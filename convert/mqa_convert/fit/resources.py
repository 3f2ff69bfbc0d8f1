"""The memory and disk budgets of a fit."""

from typing import NamedTuple

from mqa_convert.estimates import estimate_fit_disk
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.fit.sinks.probes import count_probe_tokens
from mqa_core.runtime.device import get_free_memory

_MAX_CPU_SCRATCH_BYTES = 2**31


class Resources(NamedTuple):
    activation_memory_bytes: int
    scratch_memory_bytes: int
    disk_bytes: int


def estimate_resources(loader: LayerLoader, token_count: int, config: FitConfig) -> Resources:
    target, itemsize = loader.target, loader.dtype.itemsize
    hidden_state_bytes = (token_count + count_probe_tokens(config)) * target.hidden_size * itemsize
    disk_bytes = estimate_fit_disk(target, hidden_state_bytes, itemsize)
    if config.cache_memory_bytes is not None:
        return Resources(config.cache_memory_bytes, config.cache_memory_bytes, disk_bytes)
    if loader.device.type == "cpu":
        # One layer's inputs and targets only, so that memory does not grow with depth.
        return Resources(0, min(_MAX_CPU_SCRATCH_BYTES, 9 * hidden_state_bytes // 4), disk_bytes)
    free_bytes = get_free_memory(loader.device)
    if 2 * hidden_state_bytes < free_bytes * 3 // 10:  # They all stay on the device.
        disk_bytes = estimate_fit_disk(target, 0, itemsize)
    return Resources(free_bytes * 3 // 10, free_bytes * 4 // 10, disk_bytes)
