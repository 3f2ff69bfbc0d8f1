"""Read training state of format version 1."""

import json
from pathlib import Path
from typing import Any

from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_core.checkpoint.source import Source
from mqa_core.data.corpus import Corpus
from mqa_core.storage.hashing import hash_file_samples

_OPTIMIZER_KEYS = {"mean": "exp_avg", "square": "exp_avg_sq", "remainder": "compensation"}
_LOADER_KEYS = {
    "served": "consumed_window_count",
    "distinct": "unique_window_count",
    "round": "epoch",
    "position": "epoch_window_count",
    "pool": "pool_index",
    "pool_scores": "pool_validation_kls",
}


def identify_inputs_v1(teacher: Source, student: Source, corpus: Corpus | None, column: str | None) -> dict[str, Any]:
    def hash_paths(paths: list[Path]) -> str:
        return f"files {hash_file_samples(paths, block_bytes=2**18)}"

    return {
        "teacher": hash_paths(teacher.weight_paths),
        "student": hash_paths([student.config_path, *student.weight_paths]),
        "data": corpus and (hash_paths(list(corpus.candidate_files)) if corpus.is_local else corpus.name),
        "text_column": column,
    }


def _recover_peak_learning_rate(directory: Path, step_count: int) -> float:
    """Version 1 has it only in the metrics, where step 1 used a known fraction of it."""
    with (directory / METRICS_FILE).open(encoding="utf-8") as lines:
        first_step = next(row for row in map(json.loads, lines) if row["step"] == 1)
    return float(f"{first_step['learning_rate'] * min(50, max(1, step_count // 10)):.12g}")


def migrate_metadata_v1(metadata: dict[str, Any], directory: Path) -> dict[str, Any]:
    settings, record = dict(metadata["settings"]), dict(metadata["record"])
    del settings["revision"]
    settings["batch_size"] *= settings.pop("grad_accum")
    record["loader"] = {_LOADER_KEYS[key]: value for key, value in record.pop("cursor").items()}
    record["peak_learning_rate"] = _recover_peak_learning_rate(directory, settings["steps"])
    return {"settings": settings, "record": record}


def migrate_tensor_name_v1(name: str) -> str:
    weight_name, separator, key = name.partition(":")
    return weight_name + separator + _OPTIMIZER_KEYS.get(key, key)
