"""mqa-distill beside TRL's GKDTrainer, on all parameters. The first three steps are not timed."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import click
import torch

from measure import PEERS, print_table, run_and_measure, run_command
from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_core.checkpoint.source import resolve_model_source


@click.command(help=__doc__)
@click.argument("teacher")
@click.argument("student")
@click.argument("data")
@click.option("--steps", default=6)
@click.option("--batch-size", default=4)
@click.option("--seq-len", default=512)
@click.option("--dtype", default="bfloat16")
def main(teacher: str, student: str, data: str, steps: int, batch_size: int, seq_len: int, dtype: str) -> None:
    vocab_size = resolve_model_source(teacher).config["vocab_size"]
    with tempfile.TemporaryDirectory() as scratch:
        batches, output = Path(scratch, "batches.pt"), Path(scratch, "output")
        torch.save(torch.randint(vocab_size, (steps, batch_size, seq_len + 1)), batches)
        sizes = {"steps": steps, "batch_size": batch_size, "seq_len": seq_len, "train": "all"}
        run = run_command("distill", teacher=teacher, student=student, data=data, dtype=dtype, output=output, **sizes)
        metrics = list(map(json.loads, (output / METRICS_FILE).read_text().splitlines()))
        rate = statistics.harmonic_mean(row["tokens_per_second"] for row in metrics[4:])
        peer = run_and_measure(sys.executable, PEERS / "trl_gkd.py", dtype, teacher, student, batches)
    print_table(
        [
            {"Trainer": "mqa-distill", "Tokens/s": rate, "Host GiB": run.gib},
            {"Trainer": "TRL", "Tokens/s": peer.result["tokens_per_second"][0], "Host GiB": peer.gib},
        ]
    )


if __name__ == "__main__":
    main()
