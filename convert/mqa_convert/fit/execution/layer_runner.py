"""Run one transformers decoder layer, or its attention module alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.solvers.statistics import compute_rms
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.safetensors_io import TensorReference
from mqa_core.modeling.hooks import (
    ForwardArguments,
    capture_arguments,
    capture_tensors,
    get_first_tensor,
    override_forward,
)

_ENCODER_STATES = "key_value_states"


class LayerGradients(NamedTuple):
    input: Tensor  # [windows, length, hidden]
    attention_output: Tensor  # [windows, length, hidden]
    qkv_outputs: list[Tensor]  # [windows, length, rows] for each QKV projection
    parameters: dict[str, Tensor]  # By name in the attention module.
    residual_rms: Tensor  # [windows, length, 1]. Not a gradient: the RMS of the residual stream after attention.


@dataclass(frozen=True)
class Layer:
    """Every `hidden`, `inputs` and output is [windows, length, hidden] unless stated."""

    index: int
    module: nn.Module
    architecture: Architecture  # The teacher's or the student's.
    stored_tensors: dict[str, TensorReference]  # The source checkpoint's, by name in the attention module.
    get_arguments: Callable[[Batch], ForwardArguments]
    device: torch.device
    dtype: torch.dtype
    _attention_arguments: dict[object, ForwardArguments] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.architecture.family.get_layer_name(self.index)

    @property
    def is_converted(self) -> bool:
        """Other layers can only be run and differentiated. Their attention output is that of the layer."""
        return bool(self.stored_tensors)

    @property
    def attention(self) -> nn.Module:
        name = self.architecture.family.get_relative_attention_name(self.index)
        return self.module.get_submodule(name) if self.is_converted else self.module

    def get_encoder_states(self, batch: Batch) -> Tensor:
        """Return the input of K and V in cross-attention, [windows, source length, hidden]."""
        return self.get_arguments(batch).kwargs[_ENCODER_STATES]

    @property
    def attention_norms(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.attention.named_children() if "norm" in name}

    @property
    def residual_scale(self) -> float:
        """The factor on the attention output in the residual stream. It is infinite if a norm discards the scale."""
        if self.architecture.family.has_output_norm:
            return torch.inf
        return self.architecture.settings.get("residual_multiplier", 1.0)

    @property
    def has_linear_projections(self) -> bool:
        """Whether only RoPE acts on Q, K and V, so that their bases can be changed."""
        architecture = self.architecture
        return not (self.attention_norms or architecture.settings.get("clip_qkv") or architecture.family.has_query_gate)

    @property
    def projection_parameters(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for projection in self.architecture.projection_shapes
            for name, parameter in self.attention.get_submodule(projection).named_parameters(projection)
        }

    def set_attention_tensors(self, tensors: dict[str, Tensor]) -> None:
        if self.is_converted:
            self.attention.load_state_dict({name: value.to(self.dtype) for name, value in tensors.items()}, assign=True)

    def capture_attention_arguments(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ForwardArguments]:
        """Return the attention module's input and its other arguments."""
        return capture_arguments(self.attention, lambda: self.get_arguments(batch).call_module(self.module, hidden))

    def run(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the outputs of the layer and of its attention module."""
        with capture_tensors(self.attention) as attention_outputs:
            return get_first_tensor(self.get_arguments(batch).call_module(self.module, hidden)), attention_outputs[0]

    def run_with_attention_output(self, attention_output: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        outputs = (attention_output, None, None) if self.architecture.is_encoder_decoder else (attention_output, None)
        with override_forward({self.attention: lambda *args, **kwargs: outputs}):
            return self.run(hidden, batch)[0]

    def run_attention(
        self, tensors: dict[str, Tensor], inputs: Tensor, batch: Batch, encoder_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """With the weights `tensors`, return the output and the head outputs, [windows, length, heads * head_dim]."""
        if batch.signature not in self._attention_arguments:
            self._attention_arguments[batch.signature] = self.capture_attention_arguments(inputs, batch)[1]
        arguments = self._attention_arguments[batch.signature]
        kwargs = arguments.kwargs | ({} if encoder_states is None else {_ENCODER_STATES: encoder_states})
        projection = self.attention.get_submodule(self.architecture.family.output_projection)
        with capture_tensors(projection, inputs=True) as head_outputs:
            outputs = torch.func.functional_call(self.attention, tensors, (inputs, *arguments.args), kwargs)
        return outputs[0], head_outputs[0]

    def compute_gradients(
        self, hidden: Tensor, batch: Batch, grad_output: Tensor, with_parameters: bool
    ) -> LayerGradients:
        parameters = self.projection_parameters if self.is_converted else {}
        for tensor in (hidden, *parameters.values()):  # In cross-attention, K and V do not depend on `hidden`.
            tensor.requires_grad_()
        parameters = parameters if with_parameters else {}
        names = self.architecture.family.qkv_projections if self.is_converted else ()
        projections = map(self.attention.get_submodule, names)
        with torch.enable_grad(), capture_tensors(*projections) as qkv_outputs:
            output, attention_output = self.run(hidden, batch)
        sources = [hidden, attention_output, *qkv_outputs, *parameters.values()]
        grad_input, grad_attention_output, *others = torch.autograd.grad(output, sources, grad_output)
        return LayerGradients(
            input=grad_input,
            attention_output=grad_attention_output,
            qkv_outputs=others[: len(qkv_outputs)],
            parameters=dict(zip(parameters, others[len(qkv_outputs) :], strict=True)),
            residual_rms=compute_rms(hidden / self.residual_scale + attention_output),
        )
