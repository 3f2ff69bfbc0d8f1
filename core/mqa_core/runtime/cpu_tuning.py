"""Dispatch large float32 matrix products to oneDNN. torch uses MKL, which has half the speed on some AMD CPUs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many multiplications, reordering the operands costs more than it saves.
_MIN_OPERATION_COUNT = 2**27


def _get_linear_operands(
    function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    if function is torch.nn.functional.linear:
        return args[0], args[1], args[2] if len(args) > 2 else None
    if function is torch.addmm and args[0].ndim == 1:
        return args[1], args[2].T, args[0]
    if function in (Tensor.matmul, Tensor.__matmul__) and args[1].ndim == 2:
        return args[0], args[1].T, None
    return None


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The oneDNN operator has no gradient.
        if not kwargs and not torch.is_grad_enabled() and (operands := _get_linear_operands(function, args)):
            rows, weight, bias = operands
            if rows.dtype == torch.float32 and rows.ndim > 1 and rows.numel() * len(weight) >= _MIN_OPERATION_COUNT:
                return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return function(*args, **(kwargs or {}))


def use_onednn_matmul(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    uses_mkl = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return _OneDnnMode() if uses_mkl and (device.type, dtype) == ("cpu", torch.float32) else nullcontext()
