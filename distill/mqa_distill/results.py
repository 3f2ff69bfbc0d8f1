"""What a distillation reports."""

from dataclasses import dataclass
from pathlib import Path

from mqa_core.scores import RetrievalScore


@dataclass(frozen=True)
class Distillation:
    """Drifts are in nats on held-out text. `tokens_per_second` counts training steps only, and `seconds` everything."""

    teacher: str
    student: str
    output: Path
    text: str
    split: str | None
    train: str
    batch_size: int  # Over all processes and --grad-accum.
    seq_len: int
    steps: int
    tokens: int
    tokens_per_second: float
    passes_over_text: float
    skipped_steps: int
    learning_rate: float
    held_out_tokens: int
    drift_before: float
    drift_after: float
    kl_before: float
    kl_after: float
    retrieval_before: RetrievalScore | None
    retrieval_after: RetrievalScore | None
    best_step: int
    dtype: str
    seconds: float
    next_command: str
