"""The options of mqa-eval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import click

from mqa_core.config.options import Location, Options, declare_integer, declare_option

DEFAULT_SEQ_LEN = 512
DEFAULT_SAMPLED_TOKENS = 16384
DEFAULT_RETRIEVAL_CONTEXTS = (1024, 4096)


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Options):
    section = "eval"

    teacher: Location = declare_option(
        None, "The original: directory, hub id or short name.", metavar="M", required=True
    )
    student: Sequence[Location] = declare_option((), "A converted model. Repeat for more.", metavar="DIR")
    data: Sequence[Location] = declare_option(
        (),
        "Text: a file, directory, glob or hub data set. Repeat for more. Without it, the teacher samples.",
        metavar="SRC",
    )
    seq_len: int | None = declare_integer(None, f"Tokens in a window.  [default: {DEFAULT_SEQ_LEN}]", minimum=2)
    stride: int | None = declare_integer(None, "Tokens from one window's start to the next.  [default: no overlap]")
    max_tokens: int | None = declare_integer(
        None, f"Score only the start of each text.  [default: all, or {DEFAULT_SAMPLED_TOKENS} sampled]", minimum=2
    )
    batch_size: int | None = declare_integer(None, "Windows scored at once.  [default: chosen for the device]")
    max_drift: float | None = declare_option(None, "Exit with status 1 if a drift is above this.", metavar="NATS")
    min_retrieval: float | None = declare_option(
        None,
        "Exit with status 1 if retrieval is below this fraction of the teacher's.",
        metavar="FRACTION",
        value_range=click.FloatRange(0, 1),
    )
    retrieval_context: Sequence[int] = declare_option(
        (),
        "A context length to plant facts in. Repeat for more, or give 0 for none.  [default: 1024 and 4096]",
        metavar="N",
        value_range=click.IntRange(min=0),
    )
    retrieval_facts: int = declare_integer(36, "Facts to plant at each length, at least.")
    kv_bits: Sequence[int] = declare_option(
        (), "Also score each model with a quantized cache. Repeat for both.", value_range=click.Choice([8, 4])
    )
    kv_format: Literal["ggml", "fp8"] = declare_option(
        "ggml", "Format of --kv-bits: llama.cpp's q8_0 and q4_0, or the fp8 of vLLM and SGLang."
    )
    prompts: Location | None = declare_option(
        None, "Text or chat prompts, on which to count stops, loops and valid tool calls.", metavar="FILE"
    )
    max_new_tokens: int = declare_integer(256, "Longest response to --prompts.")
    task: Sequence[Location] = declare_option(
        (), "An lm-evaluation-harness task, or its YAML file. Repeat for more.", metavar="NAME"
    )
    task_limit: int | None = declare_integer(None, "Score only the first documents of each task.")
    update_card: bool = declare_option(False, "Write the measurements into each student's model card.")
    html: Location | None = declare_option(None, "Write a self-contained report.", metavar="FILE")
    quote_text: bool = declare_option(False, "Let the report quote the worst windows of --data.")
    overwrite: bool = declare_option(False, "Replace a report that this tool wrote.", affects_result=False)
    speed: bool = declare_option(False, "Also time prefill and decoding.")
    speed_context: Sequence[int] = declare_option(
        (256, 2048), "A context length to time. Repeat for more.", metavar="N", value_range=click.IntRange(min=8)
    )
    speed_batch: Sequence[int] = declare_option(
        (1, 4), "A batch size to time. Repeat for more.", metavar="N", value_range=click.IntRange(min=1)
    )
    attention: Literal["sdpa", "eager", "flash_attention_2"] | None = declare_option(
        None, "Attention back end to time.  [default: the model's own]"
    )
    cache: Literal["dynamic", "static", "preallocated"] | None = declare_option(
        None, "Cache type to time.  [default: preallocated on a GPU, else dynamic]"
    )
    memory: float | None = declare_option(
        None,
        "Memory in which --speed finds the largest batch.  [default: the device's]",
        metavar="GIB",
        value_range=click.FloatRange(0, 2**30, min_open=True),
    )
