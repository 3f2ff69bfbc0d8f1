"""Adam steps on all attention layers, with the layers streamed unless they all fit in memory."""

from collections.abc import Callable, Hashable
from functools import cache as memoize
from functools import partial

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.end_to_end.head_scales import apply_head_scales, compute_log_scale_gradient
from mqa_convert.fit.execution.layer_runner import Layer
from mqa_convert.fit.execution.sequential import run_backward, run_forward
from mqa_core.architectures.spec import Architecture
from mqa_core.storage.tensor_cache import TensorCache
from mqa_core.training.adam import AdamConfig, update_cached_parameter
from mqa_core.training.distillation_loss import Objective, compute_distillation_loss
from mqa_core.training.lr_schedule import compute_lr_scale


def compute_projection_lr_scale(architecture: Architecture, projection: str, weight: Tensor) -> float:
    """A fused `weight` [rows, inputs] uses its smallest part, since Q can be several times as large as V."""
    is_fused = architecture.family.fused_layout and projection in architecture.family.qkv_projections
    return min(map(compute_lr_scale, architecture.split_qkv([weight]) if is_fused else [weight]))


class EndToEndTuner:
    """Each projection learns head scales and a weight delta. A delta is small, so it stays precise in 16 bits."""

    def __init__(self, context: FitContext, cache: TensorCache) -> None:
        loader = context.loader
        self._loader, self._config, self._cache = loader, context.config.end_to_end, cache
        self._load_layer: Callable[[int], Layer] = loader.load_student_layer
        self.get_initial_tensors: Callable[[int], dict[str, Tensor]] = partial(
            context.state.load_layer, device=loader.device
        )
        # On a GPU, reading each layer twice per step takes longer than the step.
        if cache.reserve_memory(loader.total_layer_bytes):
            self._load_layer, self.get_initial_tensors = memoize(self._load_layer), memoize(self.get_initial_tensors)
        self._answer_weight = context.config.retrieval.answer_weight
        self._projections = list(loader.target.projection_shapes)
        self._lr_scales: dict[Hashable, float] = {}
        self.frozen_layer_count = 0

    def get_tensors(self, layer_index: int) -> dict[str, Tensor]:
        """Return a layer's current attention tensors, in their stored dtypes."""
        tensors = dict(self.get_initial_tensors(layer_index))
        for projection in self._projections:
            if (layer_index, projection, "delta") in self._cache:
                weight = tensors[name := f"{projection}.weight"]
                tensors[name] = (weight + self._cache[layer_index, projection, "delta"]).to(weight.dtype)
                log_scales = self._cache[layer_index, projection, "log_scales"]
                tensors = apply_head_scales(self._loader.target, projection, tensors, log_scales)
        return tensors

    def _get_parameter_keys(self, layer_index: int) -> list[Hashable]:
        projections = self._projections if layer_index in self._loader.target.converted_layer_indices else []
        return [(layer_index, projection, kind) for projection in projections for kind in ("delta", "log_scales")]

    def save_snapshot(self, layer_index: int) -> None:
        for key in self._get_parameter_keys(layer_index):
            self._cache[key, "snapshot"] = self._cache[key].clone()

    def restore_snapshot(self, layer_index: int) -> None:
        """Without a snapshot, the layer returns to its initial tensors."""
        for key in self._get_parameter_keys(layer_index):
            if (key, "snapshot") in self._cache:
                self._cache[key] = self._cache[key, "snapshot"]
            else:
                del self._cache[key]

    def halve_update(self) -> None:
        for layer_index in self._loader.target.converted_layer_indices:
            for key in filter(self._cache.__contains__, self._get_parameter_keys(layer_index)):
                self._cache[key] = self._cache[key] / 2

    def _load_current_layer(self, layer_index: int) -> Layer:
        layer = self._load_layer(layer_index)
        layer.set_attention_tensors(self.get_tensors(layer_index))
        return layer

    def run_layers(self, batches: list[Batch], layer_count: int) -> list[Tensor]:
        """Return the output of the first `layer_count` layers, [windows, length, hidden] for each batch."""
        inputs = list(map(self._loader.embed_tokens, batches))
        return run_forward(self._load_current_layer, range(layer_count), batches, inputs)

    def _compute_loss_gradient(self, batch: Batch, output: Tensor, teacher_output: Tensor) -> Tensor:
        norm, head = self._loader.final_norm_and_lm_head
        token_weights = None if batch.target_mask is None else torch.where(batch.target_mask, self._answer_weight, 1.0)
        with torch.enable_grad():
            hidden, teacher_hidden = norm(output.requires_grad_()), norm(teacher_output)
            # Without cross-entropy, the targets only mark every token as not ignored.
            loss = compute_distillation_loss(hidden, head, teacher_hidden, head, batch.ids, Objective(), token_weights)
        return torch.autograd.grad(loss, output)[0]

    def _update_layer(self, layer: Layer, gradients: dict[str, Tensor], learning_rate: float) -> None:
        architecture, parameters, config = layer.architecture, layer.projection_parameters, self._config
        for projection in self._projections:
            name, key = f"{projection}.weight", (layer.index, projection)
            if key not in self._lr_scales:
                lr_scale = compute_projection_lr_scale(architecture, projection, parameters[name])
                self._lr_scales[key] = config.weight_lr_multiplier * lr_scale
            scale_gradient = compute_log_scale_gradient(architecture, projection, parameters, gradients)
            for kind, gradient, multiplier in (
                ("delta", gradients[name], self._lr_scales[key]),
                ("log_scales", scale_gradient, config.head_scale_lr_multiplier),
            ):
                update_cached_parameter(self._cache, (*key, kind), gradient, learning_rate * multiplier, AdamConfig())

    def step(self, batch: Batch, teacher_output: Tensor, learning_rate: float) -> None:
        """`teacher_output` [windows, length, hidden] is from the teacher's last layer."""
        load_layer, batches = self._load_current_layer, [batch]
        first_index = max(self.frozen_layer_count, self._loader.target.converted_layer_indices[0])
        trained_indices = range(first_index, self._loader.target.layer_count)
        inputs = self.run_layers(batches, first_index)
        (output,) = run_forward(load_layer, trained_indices, batches, inputs, self._cache)
        grad_outputs = [self._compute_loss_gradient(batch, output, teacher_output)]
        for layer, (gradients,) in run_backward(
            load_layer, trained_indices[::-1], batches, grad_outputs, self._cache, True
        ):
            if layer.is_converted:
                self._update_layer(layer, gradients.parameters, learning_rate)
