"""The default output directories, on which mqa-convert and mqa-distill must agree."""

from pathlib import Path

from mqa_core.checkpoint.source import Source


def get_conversion_directory(source: Source, kv_heads: int, head_dim: int | None) -> Path:
    """`head_dim` is None if it is the source's."""
    return Path(f"{source.base_name}-kv{kv_heads}" + (f"-hd{head_dim}" if head_dim else ""))


def get_distillation_directory(student_name: str) -> Path:
    return Path(f"{student_name}-distilled")
