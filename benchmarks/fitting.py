"""Time and peak memory of a fit, and its fraction of the machine's matrix-product rate."""

import resource
import tempfile
from pathlib import Path

import click

from measure import print_table
from mqa_convert import convert
from mqa_core.runtime.allocator import retain_freed_memory
from operations import OperationCounter, measure_matmul_rate


@click.command(help=__doc__)
@click.argument("model")
@click.argument("kv_heads", type=int)
@click.option("--head-dim", type=int)
@click.option("--data")
@click.option("--tokens", type=int)
@click.option("--output", type=click.Path(path_type=Path))
@click.option("--verbose", is_flag=True)
def main(output: Path | None, **options: object) -> None:
    retain_freed_memory()  # As the command does.
    with tempfile.TemporaryDirectory(dir=".") as scratch, OperationCounter() as counter:
        result = convert(output=output or Path(scratch, "output"), **options)
    fit, rate = result.fit, counter.total / result.seconds
    row = {"Seconds": result.seconds, "Sampling": fit.sampling_seconds}
    row |= {"GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    row |= {"Held-out drift": fit.drift, "Held-out KL": fit.kl, "GFLOP/s": rate / 1e9}
    print_table([row | {"Fraction of the matmul rate": rate / measure_matmul_rate(fit.dtype)}])


if __name__ == "__main__":
    main()
