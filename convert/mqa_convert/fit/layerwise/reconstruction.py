"""The regression problem that all stages of one layer share: its inputs, targets and errors."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mqa_convert.fit.calibration.dataset import ALL_ROWS, Batch, Rows
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.execution.weight_mapping import build_attention_tensors, read_attention_weights
from mqa_convert.fit.solvers.attention_weights import AttentionWeights
from mqa_convert.fit.solvers.statistics import (
    EPSILON,
    check_finite,
    compute_relative_error,
    compute_rms,
)
from mqa_convert.fit.solvers.whitening import InputBasis, Whitening
from mqa_core.storage.tensor_cache import TensorCache

AttentionTensors = dict[str, Tensor]


@dataclass(frozen=True)
class ReconstructionError:
    """The error of the attention output on one batch."""

    residual: Tensor  # [windows, length, hidden]
    weight: Tensor  # [windows, length, 1]
    head_outputs: Tensor  # [windows, length, query heads * d]

    @property
    def weighted_rms(self) -> Tensor:
        return compute_rms(self.residual.detach()) * self.weight

    def compute_capped_weight(self, cap: Tensor) -> Tensor:
        """Return weights under which no token's error exceeds the scalar `cap`, so that outliers do not dominate."""
        return self.weight * (cap / self.weighted_rms.clamp(min=EPSILON)).clamp(max=1)


class LayerReconstruction:
    """Creating one runs the teacher's layer. All weights and errors are in the basis of `whitening`."""

    def __init__(self, context: FitContext, layer_index: int, fisher: Tensor, cache: TensorCache) -> None:
        """`fisher` is [hidden, hidden]."""
        loader = context.loader
        self.calibration, self.config, self.dtype = context.calibration, context.config.reconstruction, loader.dtype
        self.teacher, self.student = loader.load_teacher_layer(layer_index), loader.load_student_layer(layer_index)
        self.teacher_inputs = context.get_hidden_states("teacher", layer_index)
        self.teacher_outputs = context.get_hidden_states("teacher", layer_index + 1)
        self._student_inputs, self._cache = context.get_hidden_states("student", layer_index), cache
        self._validation_errors: WeakKeyDictionary[AttentionWeights, float] = WeakKeyDictionary()
        family = loader.architecture.family
        self._has_bias = f"{family.qkv_projections[0]}.bias" in self.teacher.stored_tensors
        self._is_cross_attention = family.is_cross_attention(layer_index)
        self.whitening = self._estimate_whitening(fisher, context.config.merge.whitening_damping)
        check_finite(map(self._compute_target, self.calibration.layerwise_batches), self.teacher.name)
        self.teacher_weights = self.whitening.whiten_weights(read_attention_weights(self.teacher))

    def _compute_attention_input(self, batch: Batch) -> Tensor:
        return self.teacher.capture_attention_arguments(self._student_inputs[batch], batch)[0]

    def _estimate_whitening(self, fisher: Tensor, damping: float) -> Whitening:
        teacher, batches = self.teacher, self.calibration.training
        query_basis = InputBasis(map(self._compute_attention_input, batches), self._has_bias, damping, teacher.name)
        key_basis = query_basis
        if self._is_cross_attention:
            samples = (teacher.get_encoder_states(batch)[batch.source_mask] for batch in batches)
            key_basis = InputBasis(samples, self._has_bias, damping, teacher.name)
        return Whitening(query_basis, key_basis, fisher, damping, self.dtype)

    def sample_inputs(self, token_count: int) -> Tensor:
        """Return float32 [tokens, inputs]: whitened inputs from every batch of text, with a 1 for any bias."""
        text = self.calibration.text
        stride = max(1, sum(batch.token_count for batch in text) // token_count)
        inputs = torch.cat(
            [self._cache["inputs", batch].flatten(0, 1)[stride // 2 :: stride] for batch in text]
        ).float()
        return torch.nn.functional.pad(inputs, (0, int(self._has_bias)), value=1.0)

    def _compute_target(self, batch: Batch) -> Tensor:
        """Cache the batch's regression problem, and return the output of the teacher's layer.

        The target is the teacher's state after attention minus the student's before it, to correct earlier error.
        """
        teacher_hidden, alpha = self.teacher_inputs[batch], 1 / self.teacher.residual_scale
        output, attention_output = self.teacher.run(teacher_hidden, batch)
        self.teacher_outputs[batch] = output
        rms = compute_rms(attention_output.add(teacher_hidden, alpha=alpha))
        target = attention_output.add(teacher_hidden - self._student_inputs[batch], alpha=alpha)
        self._cache["inputs", batch] = self.whitening.query_basis.whiten_inputs(self._compute_attention_input(batch))
        if self._is_cross_attention:
            self._cache["sources", batch] = self.whitening.key_basis.whiten_inputs(
                self.teacher.get_encoder_states(batch)
            )
        self._cache["target", batch] = self.whitening.whiten_outputs(target)
        self._cache["weight", batch] = torch.where(rms > 0, 1 / rms, 0)
        if self.teacher_inputs != self._student_inputs and batch not in self.calibration.short_validation:
            self.teacher_inputs.discard([batch])
        return output

    def get_tensors(self, weights: AttentionWeights) -> AttentionTensors:
        return build_attention_tensors(self.student, weights, self.dtype)

    def _run_attention(self, tensors: AttentionTensors, batch: Batch, rows: Rows = ALL_ROWS) -> tuple[Tensor, Tensor]:
        sources = self._cache["sources", batch][rows] if self._is_cross_attention else None
        return self.student.run_attention(tensors, self._cache["inputs", batch][rows], batch[rows], sources)

    def compute_error(self, tensors: AttentionTensors, batch: Batch) -> ReconstructionError:
        output, head_outputs = self._run_attention(tensors, batch)
        return ReconstructionError(self._cache["target", batch] - output, self._cache["weight", batch], head_outputs)

    def compute_median_error(self, weights: AttentionWeights) -> Tensor:
        """Return a scalar, from the first batch of text."""
        return self.compute_error(self.get_tensors(weights), self.calibration.text[0]).weighted_rms.median()

    def compute_layer_error(
        self, tensors: AttentionTensors, batch: Batch, rows: Rows = ALL_ROWS, min_rms: float = EPSILON
    ) -> Tensor:
        """Return the relative error after the MLP, [rows, length, hidden]. The MLP can amplify small errors."""
        attention_output = self.whitening.unwhiten_outputs(self._run_attention(tensors, batch, rows)[0])
        output = self.teacher.run_with_attention_output(
            attention_output, self._student_inputs[batch][rows], batch[rows]
        )
        return compute_relative_error(self.teacher_outputs[batch][rows], output, min_rms)

    def compute_layer_error_rms(self, weights: AttentionWeights, batches: list[Batch]) -> Tensor:
        """Return [tokens]."""
        tensors = self.get_tensors(weights)
        return torch.cat([compute_rms(self.compute_layer_error(tensors, batch)).flatten() for batch in batches])

    def compute_validation_error(self, weights: AttentionWeights) -> float:
        """Return the mean RMS, not its square, so that a few tokens do not decide whether a stage is accepted."""
        if weights not in self._validation_errors:
            tensors, calibration = self.get_tensors(weights), self.calibration
            text = [self.compute_error(tensors, batch).weighted_rms.flatten() for batch in calibration.validation]
            short = self.compute_layer_error_rms(weights, calibration.short_validation).clamp(max=1)
            error = torch.cat(text).mean() + self.config.short_window_weight * short.mean()
            self._validation_errors[weights] = float(error)
        return self._validation_errors[weights]

    def is_lossless(self, weights: AttentionWeights, tolerance: float) -> bool:
        """Compare with the teacher's attention in float32, since 16-bit rounding would exceed `tolerance`."""
        batch = self.calibration.validation[0]
        inputs = self._cache["inputs", batch].float()
        sources = self._cache["sources", batch].float() if self._is_cross_attention else None
        expected, actual = (
            layer.run_attention(build_attention_tensors(layer, layer_weights, torch.float32), inputs, batch, sources)[0]
            for layer, layer_weights in ((self.teacher, self.teacher_weights), (self.student, weights))
        )
        return bool((actual - expected).norm() <= tolerance * expected.norm())
