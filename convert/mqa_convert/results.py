"""What a conversion reports."""

from dataclasses import dataclass
from pathlib import Path

from mqa_convert.plan import Layout
from mqa_core.scores import RetrievalScore


@dataclass(frozen=True)
class FitReport:
    """`drift` (nats) and `kl` are measured on `held_out_tokens` of `text` that the fit did not train on."""

    text: str
    split: str | None
    tokens: int
    requested_tokens: int  # --tokens, as given or chosen.
    held_out_tokens: int
    drift: float
    kl: float
    retrieval: RetrievalScore | None
    dtype: str
    sampling_seconds: float


@dataclass(frozen=True)
class Conversion:
    model: str
    revision: str | None
    output: Path
    method: str
    new_class: str | None
    before: Layout
    after: Layout
    context: int
    batch_size: int
    fit: FitReport | None
    seconds: float
    next_command: str
