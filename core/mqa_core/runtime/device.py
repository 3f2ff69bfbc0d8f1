"""Device and dtype selection, and memory queries."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from mqa_core.checkpoint.source import Source
from mqa_core.errors import InputError, RunError

# Their attention scores are differences of large numbers, which bfloat16 rounds away.
_FLOAT32_MODEL_TYPES = ("gpt2", "gpt_neox", "gptj", "phi")


def select_device(name: str) -> torch.device:
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not available: {str(error).splitlines()[0]}") from None
    return device


def select_dtype(name: str, device: torch.device, sources: list[Source], for_evaluation: bool = False) -> torch.dtype:
    """`auto` is bfloat16 where the hardware supports it natively. Emulated, it is slower than float32.

    `for_evaluation` also requires that all `sources` are stored in bfloat16, since rounding would change their scores.
    """
    if name != "auto":
        return getattr(torch, name)
    if any(source.config.get("model_type") in _FLOAT32_MODEL_TYPES for source in sources):
        return torch.float32
    if for_evaluation and any(source.stored_dtype != "bfloat16" for source in sources):
        return torch.float32
    if device.type == "cpu":
        is_native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(f"Out of memory. {advice}") from error
        raise
