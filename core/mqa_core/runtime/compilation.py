"""torch.compile and CUDA graphs. Both remove launch overhead and memory traffic, and change only rounding."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def _compile(function: Callable[..., Any], dynamic: bool | None = None, **options: Any) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic, options=options)


def compile_if[Function: Callable[..., Any]](use_compile: bool, function: Function, **settings: Any) -> Function:
    compiled: Any = _compile(function, **settings) if use_compile else function
    return compiled


def _is_asynchronous(function: Callable[[], object]) -> bool:
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    return True


def capture_cuda_graph(function: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a replay of the kernels of `function`, which must be idempotent.

    Without CUDA, or if it reads a value from the device, as a mixture of experts may, `function` itself is returned.
    """
    function()  # Libraries initialize on the first call.
    if device.type != "cuda":
        return function
    with torch.cuda.device(device):
        if not _is_asynchronous(function):
            return function
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            function()
    return graph.replay
