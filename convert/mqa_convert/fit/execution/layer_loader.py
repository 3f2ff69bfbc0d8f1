"""Materialize a checkpoint's transformers modules one at a time."""

import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.execution.layer_runner import Layer
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.safetensors_io import TensorReference
from mqa_core.modeling.cpu_attention import select_attention_backend
from mqa_core.modeling.encoder_decoder import EncodedSources, encode_sources
from mqa_core.modeling.hooks import ForwardArguments, capture_arguments, override_forward, split_arguments
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import build_meta_model
from mqa_core.modeling.parameter_mapping import find_stored_names, load_tensor


class _MetaModel:
    """A model without weights, from which submodules are copied with the checkpoint's weights."""

    def __init__(self, loader: "LayerLoader", architecture: Architecture) -> None:
        self._loader, self.architecture = loader, architecture
        self.model = build_meta_model(architecture.config, loader.checkpoint.source)
        select_attention_backend(self.model, loader.device)
        # With the buffers that a checkpoint stores, such as a router's bias.
        self.tensor_names = {tensor: name for name, tensor in self.model.state_dict(keep_vars=True).items()}
        self._sources: dict[object, EncodedSources] = {}
        self._arguments: dict[object, list[ForwardArguments]] = {}

    def _load_tensor(self, tensor: Tensor) -> Tensor:
        loader = self._loader
        parts = [
            load_tensor(loader.checkpoint.tensors[name]) for name in loader.stored_names[self.tensor_names[tensor]]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts).view(tensor.shape)

    def _load_parameter(self, parameter: Tensor) -> nn.Parameter:
        return nn.Parameter(self._load_tensor(parameter).to(self._loader.device, self._loader.dtype), False)

    def materialize(self, module: nn.Module, *excluded: str) -> nn.Module:
        """Return a copy of `module` with weights, except in the `excluded` submodules."""
        memo: dict[int, object] = {id(self.model.config): self.model.config}
        for buffer in module.buffers():
            values = self._load_tensor(buffer) if buffer in self.tensor_names else buffer
            memo[id(buffer)] = values.to(self._loader.device, buffer.dtype)
        prefixes = tuple(f"{name}." for name in excluded)
        for name, parameter in module.named_parameters():
            memo[id(parameter)] = parameter if name.startswith(prefixes) else self._load_parameter(parameter)
        return copy.deepcopy(module, memo)

    @cached_property
    def input_capture_model(self) -> nn.Module:
        """The base model without the weights of its layers."""
        family = self.architecture.family
        return self.materialize(self.model.get_submodule(family.base_model), family.layers)

    @cached_property
    def _encoder(self) -> nn.Module:
        return self.materialize(self.model.encoder)

    def _get_source_arguments(self, batch: Batch) -> dict[str, Tensor]:
        if not self.architecture.is_encoder_decoder:
            return {}
        if batch.signature not in self._sources:
            ids = batch.ids if batch.source_ids is None else batch.source_ids  # A probe has no sources.
            self._sources[batch.signature] = encode_sources(self._encoder, ids.to(self._loader.device))
        return self._sources[batch.signature]._asdict()

    def embed_tokens(self, batch: Batch) -> Tensor:
        """Return the first layer's input, and record the other arguments of every layer."""
        family, model, calls = self.architecture.family, self.input_capture_model, []

        def record_call(layer_index: int, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(split_arguments(args, kwargs))
            is_t5_attention = (layer_index + 1) % family.layers_per_block != 0  # A block ends with its MLP.
            return (calls[0][0], None, None) if family.layers_return_tuples or is_t5_attention else calls[0][0]

        ids, position_ids = batch.ids.to(self._loader.device), batch.position_ids.to(self._loader.device)[None]
        # Without a mask, transformers would take a gap in the positions for the start of another sequence.
        arguments = {"attention_mask": torch.ones_like(ids), "position_ids": position_ids, "use_cache": False}
        run_model = partial(model, ids, **arguments, **self._get_source_arguments(batch))
        names = map(family.get_layer_name, range(self.architecture.layer_count))
        layers = (model.get_submodule(name.partition(".")[2]) for name in names)
        with override_forward({layer: partial(record_call, index) for index, layer in enumerate(layers)}):
            capture_arguments(model.get_submodule(family.final_norm), run_model)
        self._arguments[batch.signature] = [arguments for _, arguments in calls]
        return calls[0][0]

    def get_arguments(self, layer_index: int, batch: Batch) -> ForwardArguments:
        if batch.signature not in self._arguments:
            self.embed_tokens(batch)
        return self._arguments[batch.signature][layer_index]


class LayerLoader:
    def __init__(self, checkpoint: Checkpoint, target: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype
        self.architecture, self.target = checkpoint.architecture, target
        self._teacher, self._student = _MetaModel(self, self.architecture), _MetaModel(self, target)
        self.config = self._teacher.model.config
        self.stored_names = {
            name: find_stored_names(checkpoint, self._teacher.model, name, tuple(tensor.shape))
            for tensor, name in self._teacher.tensor_names.items()
        }
        self._attention_tensors = list(map(self._find_attention_tensors, range(target.layer_count)))

    def _find_attention_tensors(self, layer_index: int) -> dict[str, TensorReference]:
        """Without the obsolete buffers that older checkpoints hold."""
        if layer_index not in self.architecture.converted_layer_indices:
            return {}
        attention = self._teacher.model.get_submodule(self.architecture.family.get_attention_name(layer_index))
        stored = self.checkpoint.get_attention_tensors(layer_index)
        return {name: stored[name] for name, _ in attention.named_parameters()}

    @property
    def total_layer_bytes(self) -> int:
        layers = self._teacher.model.get_submodule(
            f"{self.architecture.family.base_model}.{self.architecture.family.layers}"
        )
        return sum(parameter.numel() for parameter in layers.parameters()) * self.dtype.itemsize

    @cached_property
    def final_norm_and_lm_head(self) -> tuple[nn.Module, LMHead]:
        norm = self._teacher.input_capture_model.get_submodule(self.architecture.family.final_norm)
        linear = self._teacher.materialize(self._teacher.model.get_output_embeddings())
        return norm, LMHead.from_linear(linear, self.config)

    def embed_tokens(self, batch: Batch) -> Tensor:
        """Return the first layer's input, [windows, length, hidden]."""
        return self._teacher.embed_tokens(batch)

    def _load_layer(self, meta_model: _MetaModel, index: int, *excluded: str) -> Layer:
        architecture = meta_model.architecture
        module = meta_model.materialize(
            meta_model.model.get_submodule(architecture.family.get_layer_name(index)), *excluded
        )
        # Only head_dim changes the RoPE tables.
        argument_source = meta_model if architecture.head_dim != self.architecture.head_dim else self._teacher
        get_arguments = partial(argument_source.get_arguments, index)
        return Layer(
            index, module, architecture, self._attention_tensors[index], get_arguments, self.device, self.dtype
        )

    def load_teacher_layer(self, index: int) -> Layer:
        return self._load_layer(self._teacher, index)

    def load_student_layer(self, index: int) -> Layer:
        """A converted layer has no attention weights until `set_attention_tensors` is called."""
        if index not in self.target.converted_layer_indices:
            return self._load_layer(self._student, index)
        return self._load_layer(self._student, index, self.architecture.family.get_relative_attention_name(index))
