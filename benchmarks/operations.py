"""Count floating-point operations, and measure the rate at which the device multiplies matrices."""

import time
from functools import partial
from typing import Any, Self

import torch
from torch.utils.flop_counter import flop_registry

from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_core.runtime.device import select_device

_KEY = torch.DispatchKey.BackendSelect  # Every call passes it, just before the device's kernel.


def measure_matmul_rate(dtype_name: str) -> float:
    """Return the best of ten products, in operations per second."""
    device = select_device("auto")
    size = 2048 if device.type == "cpu" else 8192  # A GPU takes longer to start a small product than to do it.
    matrix = torch.randn(size, size).to(device, getattr(torch, dtype_name))
    times = []
    for _ in range(10):
        start_time = time.perf_counter()
        with torch.no_grad(), use_onednn_matmul(device, matrix.dtype):  # The faster library, where there are two.
            float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(times)


def _count_linear_operations(inputs: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * inputs.numel() * len(weight)


class OperationCounter:
    """It intercepts only the operators that it counts. A dispatch mode would slow all others, and distort the time."""

    def __enter__(self) -> Self:
        self.total, self._libraries = 0, []
        formulas = flop_registry | {torch.ops.mkldnn._linear_pointwise: _count_linear_operations}
        for packet, formula in formulas.items():
            if operator := getattr(packet, "default", None):
                self._libraries.append(torch.library.Library(operator.namespace, "IMPL"))
                self._libraries[-1].impl(operator, partial(self._run, operator, formula), _KEY.name, with_keyset=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._libraries.clear()

    def _run(self, operator: Any, formula: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator.redispatch(keys.remove(_KEY), *args, **kwargs)
        self.total += formula(*args, **kwargs, out_val=result)
        return result
