"""Time distillation, the fit, sampling and decoding on random models, beside the peers. `--tiny` runs on any CPU."""

import gc
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from shutil import rmtree

import click
import torch

from measure import PEERS, print_table, run_and_measure
from mqa_convert import convert
from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.data.generation import sample_text
from mqa_core.modeling.loading import load_model
from mqa_core.modeling.tokenizer import load_tokenizer
from mqa_core.runtime.device import select_device
from mqa_distill import Distillation, distill
from mqa_eval import evaluate
from operations import OperationCounter, measure_matmul_rate
from random_model import SHAPES, generate_documents, write_random_model

Rows = Iterator[tuple[str, float]]
DATA = "text.jsonl"
WARMUP_STEPS = 3


@dataclass(frozen=True)
class Sizes:
    small_shape: str = "1.7b"
    large_shape: str = "7b"
    seq_lens: tuple[int, ...] = (512, 2048)
    step_count: int = 23
    fit_tokens: int = 2**20
    fit_layer_counts: tuple[int, int] = (2, 4)  # The whole model's time is extrapolated from these.
    context: int = 4096
    dtype: str = "bfloat16"


TINY_SIZES = Sizes("tiny", "tiny", (32, 64), 5, 2048, (1, 2), 128, "float32")


@cache
def create_pair(shape: str) -> tuple[Path, Path]:
    teacher = write_random_model(shape, Path(shape))
    kv_heads = SHAPES[shape].num_attention_heads // 4
    return teacher, convert(model=teacher, kv_heads=kv_heads, method="mean", quiet=True).output


def count_training_operations(shape_name: str, seq_len: int, train: str) -> float:
    """Per token, for a student with a quarter of the KV heads. Recomputation and masked scores do not count."""
    shape = SHAPES[shape_name]
    hidden, layers = shape.hidden_size, shape.num_hidden_layers
    other_weights = layers * 3 * hidden * shape.intermediate_size + hidden * shape.vocab_size
    teacher, student = (other_weights + layers * factor * hidden**2 for factor in (4, 2.5))
    trained = student if train == "all" else student - other_weights
    return 2 * teacher + 4 * student + 2 * trained + 4 * layers * 2 * hidden * seq_len


def run_distillation(shape: str, sizes: Sizes, **options: object) -> tuple[Distillation, float]:
    """Also return the tokens/s after the warmup steps. The kernels are those of a long run."""
    teacher, student = create_pair(shape)
    kernels = "auto" if sizes == TINY_SIZES else "always"
    options |= {"steps": sizes.step_count, "dtype": sizes.dtype, "compile": kernels, "quiet": True}
    result = distill(teacher=teacher, student=student, data=DATA, output="output", **options)
    metrics = list(map(json.loads, (result.output / METRICS_FILE).read_text().splitlines()))
    rmtree(result.output)
    return result, statistics.harmonic_mean(row["tokens_per_second"] for row in metrics[1 + WARMUP_STEPS :])


def measure_small_distillation(sizes: Sizes, matmul_rate: float) -> Rows:
    for seq_len in sizes.seq_lens:
        _, rate = run_distillation(sizes.small_shape, sizes, batch_size=8, seq_len=seq_len, train="all")
        yield f"mqa-distill, 8 x {seq_len}: tokens/s", rate
        operations = count_training_operations(sizes.small_shape, seq_len, "all")
        yield f"mqa-distill, 8 x {seq_len}: fraction of the matmul rate", rate * operations / matmul_rate


def measure_peers(sizes: Sizes, _: float) -> Rows:
    paths = [f"batches-{seq_len}.pt" for seq_len in sizes.seq_lens]
    for seq_len, path in zip(sizes.seq_lens, paths, strict=True):
        torch.save(torch.randint(SHAPES[sizes.small_shape].vocab_size, (WARMUP_STEPS + 6, 8, seq_len + 1)), path)
    for peer in ("liger_loop", "trl_gkd") if torch.cuda.is_available() else ("trl_gkd",):
        run = run_and_measure(
            sys.executable, PEERS / f"{peer}.py", sizes.dtype, *create_pair(sizes.small_shape), *paths
        )
        for seq_len, rate in zip(sizes.seq_lens, run.result["tokens_per_second"], strict=True):
            yield f"{peer}, 8 x {seq_len}: tokens/s", rate


def measure_large_distillation(sizes: Sizes, matmul_rate: float) -> Rows:
    result, rate = run_distillation(sizes.large_shape, sizes)
    operations = count_training_operations(sizes.large_shape, result.seq_len, result.train)
    yield f"Default distillation ({result.train}, {result.batch_size} x {result.seq_len}): tokens/s", rate
    yield "Default distillation: fraction of the matmul rate", rate * operations / matmul_rate
    if torch.cuda.is_available():
        yield "Default distillation: peak GB", torch.cuda.max_memory_reserved() / 1e9


def measure_fit(sizes: Sizes, matmul_rate: float) -> Rows:
    shape, totals = SHAPES[sizes.large_shape], []
    for layer_count in sizes.fit_layer_counts:
        model = write_random_model(sizes.large_shape, Path(f"layers-{layer_count}"), layer_count)
        options = {"kv_heads": shape.num_attention_heads // 4, "tokens": sizes.fit_tokens, "dtype": sizes.dtype}
        with OperationCounter() as counter:
            result = convert(model=model, data=DATA, quiet=True, **options)
        totals.append(torch.tensor([result.seconds, counter.total]))
        rmtree(model), rmtree(result.output)
        yield f"Fit of {layer_count} layers: seconds", result.seconds
    first_count, second_count = sizes.fit_layer_counts
    weight = (shape.num_hidden_layers - first_count) / (second_count - first_count)
    seconds, operations = totals[0].lerp(totals[1], weight).tolist()
    yield "Fit, extrapolated to all layers: minutes", seconds / 60
    yield "Fit: fraction of the matmul rate", operations / seconds / matmul_rate


def measure_sampling(sizes: Sizes, _: float) -> Rows:
    source = resolve_model_source(create_pair(sizes.large_shape)[0])
    model, tokenizer = load_model(source, select_device("auto"), getattr(torch, sizes.dtype)), load_tokenizer(source)
    start_time = time.perf_counter()
    ids = sample_text(model, tokenizer, 128, sizes.seq_lens[0] + 1, 0, "benchmark")
    yield "Sampling: tokens/s", ids.numel() / (time.perf_counter() - start_time)


def measure_decoding(sizes: Sizes, _: float) -> Rows:
    (teacher, student), batch_size = create_pair(sizes.large_shape), 16
    options = {"speed_context": sizes.context, "speed_batch": batch_size, "dtype": sizes.dtype, "quiet": True}
    result = evaluate(
        teacher=teacher, student=student, data=DATA, max_tokens=512, retrieval_context=0, speed=True, **options
    )
    teacher_bytes, student_bytes = (
        info.weight_bytes + batch_size * sizes.context * info.cache_bytes_per_token
        for info in (result.teacher, *result.students)
    )
    (speed,) = result.speed
    yield "Decoding, teacher: tokens/s", speed.teacher_timing.decode.median
    yield "Decoding, student: tokens/s", speed.student_timing.decode.median
    yield "Decoding: fraction of the predicted speed-up", speed.decode_speedup * student_bytes / teacher_bytes


MEASUREMENTS: dict[str, Callable[[Sizes, float], Rows]] = {
    "peers": measure_peers,
    "distill": measure_small_distillation,
    "default-distill": measure_large_distillation,
    "sampling": measure_sampling,
    "decoding": measure_decoding,
    "fit": measure_fit,
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MEASUREMENTS)))
@click.option("--tiny", is_flag=True)
def main(names: tuple[str, ...], tiny: bool) -> None:
    sizes, has_failed = TINY_SIZES if tiny else Sizes(), False
    matmul_rate = measure_matmul_rate(sizes.dtype)
    rows = [("Matmul rate: TFLOP/s", matmul_rate / 1e12)]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        documents = generate_documents(max(50000, 3 * sizes.fit_tokens))
        Path(DATA).write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        for name in names or MEASUREMENTS:
            start_time = time.perf_counter()
            try:
                for row in MEASUREMENTS[name](sizes, matmul_rate):
                    rows.append(row)
                    click.echo(f"{row[0]} {row[1]:.4g} after {time.perf_counter() - start_time:.0f} s", err=True)
            except (Exception, SystemExit):  # The other measurements are still worth their GPU time.
                traceback.print_exc(limit=-6)
                has_failed = True
            gc.collect()
            if torch.cuda.is_available():
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
    print_table([{"Measurement": name, "Value": value} for name, value in rows])
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
