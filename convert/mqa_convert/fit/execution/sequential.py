"""Forward and backward passes that hold one layer in memory at a time."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.execution.layer_runner import Layer, LayerGradients
from mqa_convert.fit.solvers.statistics import check_finite
from mqa_core.storage.tensor_cache import TensorCache


def run_forward(
    load_layer: Callable[[int], Layer],
    layer_indices: Iterable[int],
    batches: list[Batch],
    inputs: list[Tensor],
    input_cache: TensorCache | None = None,
    require_finite: bool = False,
) -> list[Tensor]:
    """`inputs` and the result have [windows, length, hidden] for each batch. `run_backward` needs `input_cache`."""
    states = list(inputs)
    for layer_index in layer_indices:
        layer = load_layer(layer_index)
        for batch_index, batch in enumerate(batches):
            if input_cache is not None:
                input_cache["input", layer_index, batch_index] = states[batch_index]
            states[batch_index] = layer.run(states[batch_index], batch)[0]
        if require_finite:
            check_finite(states, layer.name)
    return states


def run_backward(
    load_layer: Callable[[int], Layer],
    layer_indices: Iterable[int],
    batches: list[Batch],
    grad_outputs: list[Tensor],
    input_cache: TensorCache,
    with_parameters: bool = False,
) -> Iterator[tuple[Layer, list[LayerGradients]]]:
    """Recompute each layer, in descending `layer_indices`, and yield its gradients for each batch.

    `grad_outputs` has [windows, length, hidden] for each batch.
    """
    for layer_index in layer_indices:
        layer, gradients = load_layer(layer_index), []
        for batch_index, (batch, grad_output) in enumerate(zip(batches, grad_outputs, strict=True)):
            hidden = input_cache["input", layer_index, batch_index]
            del input_cache["input", layer_index, batch_index]
            gradients.append(layer.compute_gradients(hidden, batch, grad_output, with_parameters))
        grad_outputs = [batch_gradients.input for batch_gradients in gradients]
        yield layer, gradients
