"""mqa-eval beside two runs of lm-evaluation-harness, on the same document and windows."""

import json
import sys
import tempfile
from pathlib import Path

import click

from measure import print_table, run_and_measure, run_command
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.modeling.tokenizer import load_tokenizer

_METRICS = ("bits_per_byte", "word_perplexity")


def _write_harness_task(directory: Path, text: str) -> None:
    (directory / "text.jsonl").write_text(json.dumps({"text": text}))
    task = {
        "task": "document",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(directory / "text.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": metric} for metric in _METRICS],
    }
    (directory / "document.yaml").write_text(json.dumps(task))


@click.command(help=__doc__)
@click.argument("teacher")
@click.argument("student")
@click.argument("text_file", type=click.Path(exists=True, path_type=Path))
@click.option("--windows", default=48)
@click.option("--seq-len", default=512)
@click.option("--dtype", default="bfloat16")
def main(teacher: str, student: str, text_file: Path, windows: int, seq_len: int, dtype: str) -> None:
    tokenizer = load_tokenizer(resolve_model_source(teacher))
    text = tokenizer.decode(tokenizer.encode(text_file.read_text(encoding="utf-8"))[: windows * seq_len])
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        _write_harness_task(directory, text)
        # The harness opens a document with BOS, and its windows of N inputs overlap by one token.
        (directory / "text.txt").write_text(tokenizer.decode(tokenizer.document_start) + text, encoding="utf-8")
        same = {"seq_len": seq_len + 1, "stride": seq_len, "dtype": dtype, "retrieval_context": 0}
        run = run_command("eval", teacher=teacher, student=student, data=directory / "text.txt", **same)
        score = run.result["results"][0]
        rows: list[dict[str, object]] = [{"Program": "mqa-eval", "Seconds": run.seconds, "GiB": run.gib}]
        rows[0] |= {key: value for key, value in score.items() if key.endswith(_METRICS)}
        for role, model in (("teacher", teacher), ("student", student)):
            arguments = f"pretrained={model},dtype={dtype},max_length={seq_len}"
            argv = ["--model_args", arguments, "--device", run.result["device"], "--output_path", directory / role]
            peer = run_and_measure(
                sys.executable, "-m", "lm_eval", "--include_path", directory, "--tasks", "document", *argv
            )
            result = json.loads(next((directory / role).rglob("results*.json")).read_text())["results"]["document"]
            figures = {f"{role}_{metric}": result[f"{metric},none"] for metric in _METRICS}
            rows.append({"Program": f"lm-eval, {role}", "Seconds": peer.seconds, "GiB": peer.gib} | figures)
    print_table(rows)


if __name__ == "__main__":
    main()
