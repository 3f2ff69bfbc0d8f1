"""Every command and its Python function, on random models of several sizes and at ten times the text and depth."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from measure import print_table, run_and_measure, run_command

# Shape, layers, and how many times the usual text.
_INPUTS = [("tiny", 2, 1), ("tiny", 20, 1), ("tiny", 2, 10), ("small", 4, 1), ("1.7b", 2, 1)]
_TOKENS = 2048


def _build_jobs(model: Path, data: str, tokens: int) -> dict[str, tuple[str, dict[str, Any]]]:
    fitted, shared = model.with_name("fitted"), {"data": data, "overwrite": True}
    convert_options = {"model": model, "kv_heads": 1, "output": fitted, **shared}
    pair = {"teacher": model, "student": fitted, **shared}
    return {
        "--dry-run": ("convert", convert_options | {"dry_run": True}),
        "mean": ("convert", convert_options | {"method": "mean"}),
        "fit": ("convert", convert_options | {"tokens": tokens}),
        "distill": ("distill", pair | {"steps": tokens // 512, "output": model.with_name("trained")}),
        "eval": ("eval", pair | {"max_tokens": tokens}),
    }


def _time_python_function(command: str, options: dict[str, Any]) -> float:
    """In a process of its own, with the libraries already imported."""
    call = {"convert": "convert", "distill": "distill", "eval": "evaluate"}[command]
    program = (
        f"import time, mqa_distill.runner, mqa_convert.fit.pipeline, mqa_eval.runner\n"
        f"from pathlib import PosixPath; from mqa_{command} import {call}\n"
        f"start = time.perf_counter(); {call}(quiet=True, **{options!r}); print(time.perf_counter() - start)"
    )
    return float(run_and_measure(sys.executable, "-c", program).output)


@click.command(help=__doc__)
@click.argument("data")
def main(data: str) -> None:
    for command in ("convert", "distill", "eval"):
        print(f"mqa-{command} --help: {run_command(command, help=True).seconds:.2f} s")
    rows = []
    for shape, layers, times in _INPUTS:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            model = Path(scratch, "model")
            run_and_measure(sys.executable, Path(__file__).with_name("random_model.py"), shape, layers, model)
            row: dict[str, object] = {"Input": f"{shape}, {layers} layers, {times * _TOKENS:,} tokens"}
            for name, (command, options) in _build_jobs(model, data, times * _TOKENS).items():
                run = run_command(command, **options)
                row[name] = f"{run.seconds:.1f} / {_time_python_function(command, options):.1f}"
                if name == "fit":
                    row["fit, GiB"] = round(run.gib, 2)
            rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
