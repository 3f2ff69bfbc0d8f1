"""The options of mqa-convert."""

from dataclasses import dataclass
from typing import Literal

import click

from mqa_core.config.options import Location, TrainingOptions, declare_integer, declare_option

MIN_TOKENS, DEFAULT_TOKENS, MAX_DEFAULT_TOKENS = 2**10, 2**15, 2**20


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(TrainingOptions):
    section = "convert"

    model: Location = declare_option(None, "Directory, hub id or short name (llama).", metavar="M", required=True)
    kv_heads: int | None = declare_integer(None, "KV heads to keep. Must divide the model's.")
    head_dim: int | None = declare_integer(None, "A multiple of the model's head size, for fewer but wider heads.")
    cache_fraction: float | None = declare_option(
        None,
        "In place of --kv-heads: use the best layout within this fraction of the cache.",
        metavar="F",
        value_range=click.FloatRange(0, 1, min_open=True, max_open=True),
    )
    method: Literal["fit", "mean"] = declare_option(
        "fit", "fit calibrates on text. mean averages heads and needs retraining."
    )
    tokens: int | None = declare_integer(
        None,
        "Calibration tokens for fit. More reduce drift.  "
        f"[default: {DEFAULT_TOKENS}, or up to {MAX_DEFAULT_TOKENS} on a GPU]",
        minimum=MIN_TOKENS,
    )
    dry_run: bool = declare_option(
        False, "Read only the config, and show what each layout saves.", affects_result=False
    )
    context: int | None = declare_integer(
        None, "Context length for cache sizes.  [default: the model's longest]", affects_result=False
    )
    batch_size: int = declare_integer(1, "Batch size for cache sizes.", affects_result=False)
    cache_dtype: Literal["float32", "bfloat16", "float16", "fp8", "int8", "int4"] | None = declare_option(
        None, "Type of the cache, for cache sizes.  [default: the model's]", affects_result=False
    )
