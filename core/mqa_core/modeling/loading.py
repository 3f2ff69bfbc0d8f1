"""Load and validate stock transformers models. Remote code never runs."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from mqa_core.architectures.t5 import T5_MODEL_TYPE
from mqa_core.checkpoint.file_names import GENERATION_CONFIG_FILE
from mqa_core.checkpoint.source import Source
from mqa_core.checkpoint.weight_files import read_weight_file
from mqa_core.errors import InputError, summarize_error
from mqa_core.modeling.cpu_attention import select_attention_backend
from mqa_core.reporting import suppress_library_warnings
from mqa_core.runtime.device import is_out_of_memory

Model = Any

_LAYER_PARAMETER = re.compile(r"^(?!vision_model\.).*\.\d+\..*(\.weight|_proj\.bias)$")


def _register_own_class(config_content: dict[str, Any]) -> None:
    """A converted T5 then loads with this package's class, and the copy in its directory never runs."""
    if config_content.get("model_type") == T5_MODEL_TYPE:
        from mqa_core.modeling.modeling_mqa_t5 import MqaT5Config, MqaT5ForConditionalGeneration

        AutoConfig.register(T5_MODEL_TYPE, MqaT5Config, exist_ok=True)
        AutoModelForSeq2SeqLM.register(MqaT5Config, MqaT5ForConditionalGeneration, exist_ok=True)


def _get_auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


@contextmanager
def explain_load_error(description: object) -> Iterator[None]:
    """Silence transformers, and report any of its exception types as an InputError about `description`."""
    previous_hook = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        # Constructing a model draws from the global generator.
        with suppress_library_warnings(), torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"Cannot load {description}: {type(error).__name__}: {summarize_error(error)}") from error
    finally:
        transformers_logging.set_tqdm_hook(previous_hook)


def load_config(source: Source) -> Any:
    if "model_type" not in source.config:
        raise InputError(f"{source.config_path} has no model_type.")
    _register_own_class(source.config)
    with explain_load_error(source.config_path):
        return AutoConfig.from_pretrained(source.directory, trust_remote_code=False)


def build_meta_model(config_content: dict[str, Any], source: Source) -> Model:
    """Return the text model with untied parameters on the meta device, and real buffers."""
    from accelerate import init_empty_weights

    _register_own_class(config_content)
    # A copy, with transformers' encoding of infinite values undone.
    content = json.loads(
        json.dumps(config_content), object_hook=lambda item: float(item["__float__"]) if "__float__" in item else item
    )
    with explain_load_error(source.config_path), init_empty_weights(include_buffers=False):
        config = AutoConfig.for_model(**content).get_text_config()
        config.tie_word_embeddings = False
        return _get_auto_class(config).from_config(config, trust_remote_code=False).eval().requires_grad_(False)


def get_context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def list_first_positions(config: Any) -> list[int]:
    """Return a first position for each set of RoPE frequencies.

    With longrope, transformers uses the long factors only beyond the original context, but engines use them
    everywhere. RoPE depends only on distances, so a window that starts beyond it runs as it would in an engine.
    """
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    length = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return [0, length] if length and length < config.max_position_embeddings else [0]


def resolve_seq_len(requested: int | None, default: int, sources: list[Source]) -> int:
    """Return a --seq-len that is within the context of all `sources`."""
    contexts = {source.name: get_context_length(load_config(source)) for source in sources}
    for name, context in contexts.items():
        if requested and requested > context:
            raise InputError(f"--seq-len {requested} is beyond the {context}-token context of {name}.")
    return requested or min(default, *contexts.values())


@contextmanager
def _hide_adapter_files(directory: Path) -> Iterator[Path]:
    """transformers would apply an adapter that lies beside merged weights a second time, and has no switch for it."""
    if not (directory / "adapter_config.json").exists():
        yield directory
        return
    with tempfile.TemporaryDirectory() as view:
        for path in directory.iterdir():
            if not path.name.startswith("adapter_"):
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def _load_pretrained(source: Source, **settings: Any) -> Model:
    source.weight_paths  # noqa: B018 (downloads and checks the files)
    # By default, transformers downloads kernels for the device that it loads on, which need not be the one that runs.
    settings |= {"trust_remote_code": False, "use_kernels": False}
    with _hide_adapter_files(source.directory) as directory, explain_load_error(source.config_path):
        model, report = _get_auto_class(load_config(source)).from_pretrained(
            directory, output_loading_info=True, ignore_mismatched_sizes=True, **settings
        )
    prefix = f"{source.config_path} calls for"
    if report["missing_keys"]:
        raise InputError(f"{prefix} the tensor {min(report['missing_keys'])}, which the weights lack.")
    if unused := list(filter(_LAYER_PARAMETER.search, report["unexpected_keys"])):
        raise InputError(f"{prefix} no {min(unused)}: the weights hold more than it describes.")
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise InputError(f"{prefix} {name} of shape {tuple(expected)}, but the weights have {tuple(stored)}.")
    return model


def validate_checkpoint(source: Source) -> Model:
    """Raise an InputError that names the file if transformers rejects `source`. Return a model to inspect, not run."""
    load_config(source)
    for path in source.weight_paths:
        read_weight_file(path)  # Names a damaged file, which transformers does not.
    if (path := source.directory / GENERATION_CONFIG_FILE).exists():
        with explain_load_error(path):
            GenerationConfig.from_pretrained(source.directory)
    # Quantizers need a real device.
    return _load_pretrained(source, device_map=None if "quantization_config" in source.config else "meta")


def load_model(source: Source, device: torch.device, dtype: torch.dtype, keep_on_host: bool = False) -> Model:
    """Return the frozen model in evaluation mode, with the fastest attention back end for `device`.

    With `keep_on_host`, the weights stay memory-mapped for the caller to shard or move.
    """
    model = _load_pretrained(source, dtype=dtype).to("cpu" if keep_on_host else device).eval().requires_grad_(False)
    select_attention_backend(model, device)
    return model
