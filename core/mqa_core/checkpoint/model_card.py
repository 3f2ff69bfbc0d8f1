"""The model card of an output. It is published with the model, so it names no local path and quotes no text."""

import re
from pathlib import Path
from typing import Any

import yaml

from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.file_names import CARD_FILE
from mqa_core.checkpoint.lineage import LineageStep
from mqa_core.checkpoint.source import Source
from mqa_core.config.command import format_command
from mqa_core.config.input_references import is_input_reference
from mqa_core.config.options import list_values
from mqa_core.scores import RetrievalScore, format_retrieval

_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---\s*(\n|$)", re.DOTALL)
_MAX_FRONT_MATTER_CHARACTERS = 2**18
# These describe the base model's own results and lineage.
_UNINHERITED_KEYS = (
    *("model-index", "eval_results", "metrics", "widget"),
    *("new_version", "base_model", "base_model_relation", "base_model_revision", "model_name"),
)
# An output holds safetensors only, and no remote code.
_FILE_FORMAT_TAGS = (
    *("onnx", "transformers.js", "gguf", "ggml", "openvino", "coreml", "tflite", "litert", "mlx", "executorch"),
    *("tf", "keras", "jax", "flax", "rust", "tensorboard", "tensorrt", "custom_code"),
)
# Trainers write local data sets and adapters into the metadata. A hub id has at most one slash and no file suffix.
_LOCAL_PATH = re.compile(r"(^|:)([/~]|\.\.?/)(?!/)|\\|^[^\s:]*/[^\s:]*(/|\.(jsonl?|txt|csv|parquet)$)")
_PLACEHOLDERS = {"model": "BASE_MODEL", "teacher": "BASE_MODEL", "student": "PREVIOUS_OUTPUT", "data": "YOUR_TEXT"}


def _read_front_matter(base: Source) -> dict[str, Any]:
    path = base.metadata_directory / CARD_FILE
    if not path.is_file():
        return {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        match = _FRONT_MATTER.match(file.read(_MAX_FRONT_MATTER_CHARACTERS))
    try:
        metadata = match and yaml.safe_load(match[1])
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # The hub would show no metadata for the base model either.
    return metadata if isinstance(metadata, dict) else {}


def _is_local_path(value: object) -> bool:
    return isinstance(value, str) and bool(_LOCAL_PATH.search(value))


def _build_metadata(base: Source) -> dict[str, Any]:
    metadata = {
        key: [item for item in value if not _is_local_path(item)] if isinstance(value, list) else value
        for key, value in _read_front_matter(base).items()
        if key not in _UNINHERITED_KEYS and (key == "license_link" or not _is_local_path(value))
    }
    tags = metadata["tags"] if isinstance(metadata.get("tags"), list) else []
    tags = [tag for tag in tags if str(tag).lower() not in (*_FILE_FORMAT_TAGS, "mqa-tools")]
    metadata |= {"library_name": "transformers", "tags": [*tags, "mqa-tools"]}
    return metadata | ({} if base.is_local else {"base_model": base.name, "base_model_revision": base.commit})


def _format_code(text: object) -> str:
    return "`" + re.sub(r"[^\w./:+ -]", "_", str(text)) + "`"


def _format_step_command(step: LineageStep) -> str:
    options = {
        name: [
            _PLACEHOLDERS[name] if is_input_reference(item) else " ".join(str(item).split())
            for item in list_values(value)
        ]
        for name, value in step.options.items()
    }
    return " ".join(format_command(step.command, options).splitlines())


def _describe_method(lineage: list[LineageStep]) -> str:
    methods = [_format_code(step.options.get("method", "fit")) for step in lineage if step.command == "convert"]
    description = f"converted by {', then '.join(methods)}" if methods else "converted"
    token_counts = [step.tokens for step in lineage if step.command == "distill"]
    if token_counts:
        description += f", then distilled for {sum(token_counts):,} tokens"
    return description + (f" in {len(token_counts)} runs" if len(token_counts) > 1 else "")


def _describe_text(step: LineageStep) -> str:
    data = step.options.get("data")
    if data is None:
        return "text that the base model generated"
    if isinstance(data, list):
        return f"the {len(data)} data sets that it was trained on"
    if is_input_reference(data):
        return "the local text that it was trained on"
    return f"the {_format_code(step.options.get('split'))} split of {_format_code(data)}"


def write_model_card(
    directory: Path,
    base: Source,
    lineage: list[LineageStep],
    architectures: tuple[Architecture | None, Architecture],
    drift: tuple[float, int] | None,
    retrieval: RetrievalScore | None,
) -> None:
    """`architectures` are those before and after. `drift` is in nats, with the number of held-out tokens."""
    before, after = architectures
    is_widened = before is not None and before.head_dim != after.head_dim
    heads = f"{after.kv_heads} KV head{'s' * (after.kv_heads > 1)}" + (
        f" of size {after.head_dim}" if is_widened else ""
    )
    quality = "not measured"
    if drift:
        quality = f"{drift[0]:+.3f} nats on {drift[1]:,} held-out tokens of {_describe_text(lineage[-1])}"
    loading = "Stock `AutoModelForCausalLM` loads it."
    if after.family.code_file:
        loading = f"`AutoModelForSeq2SeqLM` loads it with `trust_remote_code=True`, from `{after.family.code_file}`."
    lines = [
        "---",
        yaml.safe_dump(_build_metadata(base), sort_keys=False, allow_unicode=True) + "---\n",
        f"# {_format_code(base.public_name)} with {heads}\n",
        f"A conversion by mqa-tools to a smaller KV cache. {loading}",
        "The base model's licence and terms apply.\n",
        *([] if base.is_local else [f"- Base revision: `{base.commit}`"]),
        f"- KV heads: {before.kv_heads if before else 'unknown'} before, {after.kv_heads} after",
        *([f"- Head size: {before.head_dim} before, {after.head_dim} after"] if before and is_widened else []),
        f"- Method: {_describe_method(lineage)}",
        f"- Drift, the log of its perplexity over the base model's: {quality}",
        f"- Retrieval: {format_retrieval(retrieval)}\n",
        "To reproduce it:\n",
        *(f"    {_format_step_command(step)}" for step in lineage),
    ]
    (directory / CARD_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
