"""A convertible checkpoint, with its attention tensors validated against its config."""

import re

from mqa_core.architectures.adapters import import_adapter
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.checkpoint.safetensors_io import FLOAT_DTYPES, TensorReference
from mqa_core.checkpoint.source import Source
from mqa_core.checkpoint.weight_files import read_weight_file
from mqa_core.errors import InputError

_MULTIMODAL_PREFIX = re.compile(r"^(model\.)?language_model\.(model\.)?")

Shard = dict[str, TensorReference]


def _split_into_shards(tensors: Shard) -> list[Shard]:
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors, get_storage_size=lambda tensor: tensor.byte_count, filename_pattern="{suffix}", max_shard_size="5GB"
    )
    return [{name: tensors[name] for name in names} for names in split.filename_to_tensors.values()]


class Checkpoint:
    """`shards` have the stored names. `tensors` have canonical names: those in the output class's text model."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.architecture = parse_architecture(source)
        self.shards = list(map(read_weight_file, source.weight_paths))
        if model_type := self.architecture.adapted_from:
            stored = {name: tensor for shard in self.shards for name, tensor in shard.items()}
            try:
                self.shards = _split_into_shards(import_adapter(model_type).adapt_tensors(stored, source.config))
            except KeyError as error:
                raise InputError(
                    f"{source.config_path} calls for the tensor {error}, which the weights lack."
                ) from None
        if self.architecture.family.has_draft_layers:
            self.shards = [
                {name: tensor for name, tensor in shard.items() if not self._is_draft_tensor(name)}
                for shard in self.shards
            ]
        self.tensors = {
            self.get_canonical_name(name): tensor for shard in self.shards for name, tensor in shard.items()
        }
        self._validate_attention_tensors()

    def _is_draft_tensor(self, name: str) -> bool:
        """A multi-token-prediction layer would keep the old KV-head count, which no longer matches the config."""
        architecture = self.architecture
        count = (
            architecture.settings.get("num_nextn_predict_layers") or architecture.settings.get("num_mtp_layers") or 0
        )
        prefixes = (
            f"{architecture.family.get_layer_name(architecture.layer_count + index)}." for index in range(count)
        )
        return self.get_canonical_name(name).startswith((f"{architecture.family.base_model}.mtp", *prefixes))

    def _validate_attention_tensors(self) -> None:
        family, layer_count = self.architecture.family, self.architecture.layer_count
        for layer_index in self.architecture.converted_layer_indices:
            for projection, shape in self.architecture.projection_shapes.items():
                prefix = f"{family.get_attention_name(layer_index)}.{projection}"
                self.require_tensor(f"{prefix}.weight", shape)
                if f"{prefix}.bias" in self.tensors:
                    self.require_tensor(f"{prefix}.bias", shape[:1])
        if any(name.startswith(family.get_layer_name(layer_count) + ".") for name in self.tensors):
            raise InputError(
                f"{self.source.config_path} gives {self.architecture.block_count} layers, but the weights hold more."
            )

    def get_canonical_name(self, name: str) -> str:
        family, name = self.architecture.family, _MULTIMODAL_PREFIX.sub("", name)
        is_canonical = name.split(".")[0] in (family.base_model, *family.other_top_level_modules)
        return name if is_canonical else f"{family.base_model}.{name}"

    def resolve_tied_name(self, name: str) -> str:
        """Return the canonical name of the tensor that transformers loads into the parameter `name`.

        A stored tensor wins over the tie flag. If only one of the embedding and the LM head is stored, it serves both.
        """
        name, tied_names = self.get_canonical_name(name), self.architecture.family.tied_weights
        if name in self.tensors or name not in tied_names or not self.architecture.has_tied_embeddings:
            return name
        return next(filter(self.tensors.__contains__, tied_names), name)

    def require_tensor(self, name: str, shape: tuple[int, ...]) -> TensorReference:
        config_path = self.source.config_path
        if name not in self.tensors:
            raise InputError(f"{config_path} calls for the tensor {name}, which the weights lack.")
        tensor = self.tensors[name]
        if tensor.dtype not in FLOAT_DTYPES:
            raise InputError(f"{name} in {tensor.path} is quantized ({tensor.dtype}). Convert first, quantize after.")
        if tensor.shape != shape:
            raise InputError(f"{config_path} calls for {name} of shape {shape}, but {tensor.path} has {tensor.shape}.")
        return tensor

    def get_module_tensors(self, module_name: str) -> Shard:
        """Return a module's tensors by their names relative to it."""
        prefix = module_name + "."
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def get_attention_tensors(self, layer_index: int) -> Shard:
        return self.get_module_tensors(self.architecture.family.get_attention_name(layer_index))

    @property
    def byte_count(self) -> int:
        return sum(tensor.byte_count for tensor in self.tensors.values())
