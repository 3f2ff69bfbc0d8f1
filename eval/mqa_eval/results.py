"""What an evaluation reports. docs/evaluation.md defines each figure."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class PositionDrift:
    first: int
    last: int
    drift: float
    student_loss: float


@dataclass(frozen=True)
class WindowDrift:
    window: int
    drift: float
    text: str


@dataclass(frozen=True)
class Score:
    """One student on one text. With `kv_bits`, `student` may also name the teacher."""

    student: str
    kv_bits: int | None
    cache_bytes_per_token: int
    text: str
    split: str | None
    has_long_rope: bool  # Whether both models used their longrope long factors.
    tokens: int
    windows: int
    teacher_perplexity: float
    student_perplexity: float
    drift: float
    drift_percent: float
    drift_interval: tuple[float, float] | None
    assistant_tokens: int
    assistant_drift: float | None
    mean_kl: float
    p99_kl: float
    top1_agreement: float
    teacher_bits_per_byte: float | None
    student_bits_per_byte: float | None
    teacher_word_perplexity: float | None
    student_word_perplexity: float | None
    median_window_drift: float
    worst_windows: list[WindowDrift]
    drift_by_position: list[PositionDrift]
    fitted_on_text: bool

    @property
    def condition(self) -> str:
        """What follows the text's name in a report."""
        return ", with the long RoPE factors" if self.has_long_rope else ""


@dataclass(frozen=True)
class DepthAccuracy:
    depth: float  # The middle of a range of depths. 0 is the start of the context.
    teacher_accuracy: float
    student_accuracy: float


@dataclass(frozen=True)
class Retrieval:
    """Losses are nats per answer. It is not conclusive if the teacher itself fails."""

    student: str
    kv_bits: int | None
    context: int
    answers: int
    teacher_accuracy: float
    student_accuracy: float
    teacher_loss: float
    student_loss: float
    is_conclusive: bool
    by_depth: list[DepthAccuracy]


@dataclass(frozen=True)
class ResponseRates:
    stop_rate: float
    loop_rate: float
    tool_call_rate: float | None  # Of the prompts that have tools.
    mean_tokens: float


@dataclass(frozen=True)
class Generation:
    student: str
    prompts: int
    max_new_tokens: int
    teacher_rates: ResponseRates
    student_rates: ResponseRates


@dataclass(frozen=True)
class TaskScore:
    student: str
    task: str
    metric: str
    documents: int
    teacher_score: float
    student_score: float
    difference: float
    difference_interval: tuple[float, float] | None


@dataclass(frozen=True)
class Verdict:
    """`value` and `passed` are None if the teacher's own failure allows no conclusion."""

    student: str
    kv_bits: int | None
    option: str
    limit: float
    value: float | None
    passed: bool | None


@dataclass(frozen=True)
class ModelInfo:
    """Sizes are in `cache_dtype`, in which the model is stored and served by default."""

    name: str
    revision: str | None
    cache_dtype: str
    cache_bytes_per_token: int
    weight_bytes: int


@dataclass(frozen=True)
class Rate:
    """Tokens per second over repeated runs."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Timing:
    prefill: Rate
    decode: Rate
    largest_batch: int


@dataclass(frozen=True)
class Speed:
    """A student and the teacher, timed alternately."""

    student: str
    context: int
    batch_size: int
    attention: str
    cache: str
    memory_bytes: int
    teacher_timing: Timing
    student_timing: Timing
    decode_speedup: float


@dataclass(frozen=True)
class Evaluation:
    # The lists whose entries name a `student`.
    RESULT_FIELDS: ClassVar = ("verdicts", "results", "retrieval", "generation", "tasks", "speed")

    verdicts: list[Verdict]
    teacher: ModelInfo
    students: list[ModelInfo]
    results: list[Score]
    retrieval: list[Retrieval]
    generation: list[Generation]
    tasks: list[TaskScore]
    speed: list[Speed]
    seq_len: int
    stride: int
    max_tokens: int | None
    max_drift: float | None
    min_retrieval: float | None
    kv_format: str
    dtype: str
    device: str
    seed: int
    versions: dict[str, str]

    @property
    def failed_verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.passed is False]
