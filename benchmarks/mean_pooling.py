"""Mean pooling beside a plain copy and the usual script."""

import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from measure import PEERS, print_table, run_and_measure, run_command
from mqa_core.checkpoint.source import resolve_model_source


@click.command(help=__doc__)
@click.argument("model")
@click.argument("kv_heads", type=int)
@click.option("--rounds", default=3)
def main(model: str, kv_heads: int, rounds: int) -> None:
    directory, runs = resolve_model_source(model).weight_paths[0].parent, defaultdict(list)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        output = Path(scratch, "output")
        programs = {
            "mqa-convert": lambda: run_command(
                "convert", model=directory, kv_heads=kv_heads, method="mean", output=output
            ),
            "cp": lambda: run_and_measure("cp", "-rL", "--reflink=never", directory, output),
            "load, pool, save": lambda: run_and_measure(
                sys.executable, PEERS / "load_pool_save.py", directory, kv_heads, output
            ),
        }
        for _ in range(1 + rounds):  # The first round fills the page cache.
            for name, program in programs.items():
                runs[name].append(program())
                shutil.rmtree(output)
                os.sync()
    print_table(
        [
            {
                "Program": name,
                "Seconds": statistics.median(run.seconds for run in program_runs[1:]),
                "GiB": program_runs[-1].gib,
            }
            for name, program_runs in runs.items()
        ]
    )


if __name__ == "__main__":
    main()
