"""Run a converted model in llama.cpp: convert to GGUF, compare perplexity, quantize to 4 bits and time decoding.

llama.cpp's programs must be on the PATH. CONVERTER is its convert_hf_to_gguf.py.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from mqa_core.checkpoint.source import resolve_model_source
from mqa_eval import evaluate

_WINDOW, _WINDOWS = 512, 4


def _run(*argv: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{argv[0]} failed:\n{result.stderr[-2000:]}")
    return result


def _measure_engine_perplexity(gguf: Path, text: Path) -> float:
    result = _run("llama-perplexity", "-m", gguf, "-f", text, "-c", _WINDOW, "--chunks", _WINDOWS)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[0])


def _measure_reference_perplexity(teacher: str, student: str, text: Path) -> float:
    """llama.cpp scores only the second half of each window, which is our last range of positions, within a token."""
    windows = {"seq_len": _WINDOW, "max_tokens": _WINDOW * _WINDOWS}
    (score,) = evaluate(teacher=teacher, student=student, data=text, retrieval_context=0, quiet=True, **windows).results
    return math.exp(score.drift_by_position[-1].student_loss)


@click.command(help=__doc__)
@click.argument("converter")
@click.argument("teacher")
@click.argument("student")
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--context", default=2048)
@click.option("--threads", default=2)
def main(converter: str, teacher: str, student: str, text: Path, context: int, threads: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        full, small = Path(scratch, "full.gguf"), Path(scratch, "small.gguf")
        for model in (teacher, student):
            _run(
                sys.executable,
                converter,
                resolve_model_source(model).weight_paths[0].parent,
                "--outfile",
                full,
                "--outtype",
                "bf16",
            )
            _run("llama-quantize", full, small, "Q4_0")
            if model == student:
                reference = _measure_reference_perplexity(teacher, student, text)
                engine, quantized = (_measure_engine_perplexity(gguf, text) for gguf in (full, small))
                print(f"Perplexity: mqa-eval {reference:.3f}, llama.cpp {engine:.3f}, at 4 bits {quantized:.3f}")
            sizes = ["-p", 0, "-n", 32, "-d", context, "-r", 2, "-t", threads]
            timing = _run("llama-bench", "-m", small, *sizes, "-o", "json")
            rate = json.loads(timing.stdout)[0]
            print(f"{model}: {rate['avg_ts']:.1f} ± {rate['stddev_ts']:.1f} tokens/s at 4 bits, context {context}")


if __name__ == "__main__":
    main()
