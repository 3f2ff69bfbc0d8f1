"""Approximate weight counts from a config, and the memory and disk that training them takes."""

from dataclasses import dataclass
from typing import Literal

from mqa_core.architectures.spec import Architecture

TrainedScope = Literal["all", "attention", "query", "lora"]
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_STATE_COPY_COUNT = 4  # A weight, its two Adam moments and its compensation.
_INNER_SIZE_KEYS = ("moe_intermediate_size", "intermediate_size")
_MAX_WEIGHT_MEMORY_FRACTION = 0.75  # The rest is for activations and sampling.


@dataclass(frozen=True)
class WeightCounts:
    total: int
    attention: int
    active: int  # Those that one token is multiplied by.
    lm_head: int

    @classmethod
    def from_architecture(cls, architecture: Architecture) -> "WeightCounts":
        settings, hidden_size = architecture.settings, architecture.hidden_size
        expert_count = next((count for count in map(settings.get, EXPERT_COUNT_KEYS) if isinstance(count, int)), 1)
        inner_size = next(
            (size for size in map(settings.get, _INNER_SIZE_KEYS) if isinstance(size, int)), 4 * hidden_size
        )
        # Gated MLPs have three matrices. The older families have two, at four times the hidden size.
        matrix_count = 2 if architecture.adapted_from or architecture.model_type in ("falcon", "phi") else 3
        mlp = architecture.block_count * matrix_count * hidden_size * inner_size
        attention, lm_head = architecture.projection_parameter_count, hidden_size * settings.get("vocab_size", 0)
        # An encoder is about as large as its decoder without cross-attention, and a recurrent layer as attention.
        others = 4 * hidden_size**2 * (architecture.layer_count - len(architecture.converted_layer_indices))
        dense = attention + others + mlp * architecture.is_encoder_decoder
        total = dense + expert_count * mlp + (1 if architecture.has_tied_embeddings else 2) * lm_head
        return cls(total, attention, dense + (settings.get("num_experts_per_tok") or 1) * mlp + lm_head, lm_head)

    def count_trained(self, scope: TrainedScope) -> int:
        return {"all": self.total, "attention": self.attention, "query": self.attention // 2, "lora": 0}[scope]


def estimate_training_memory(teacher_count: int, student: WeightCounts, scope: TrainedScope, itemsize: int) -> int:
    """Return the bytes of weights, gradients and optimizer state. Frozen weights outside attention are shared."""
    trained = student.count_trained(scope)
    copy_count = _STATE_COPY_COUNT - (itemsize == 4)  # float32 needs no compensation.
    return itemsize * (teacher_count + max(trained, student.attention) + copy_count * trained)


def estimate_training_disk(trained_bytes: int, output_bytes: int) -> int:
    """The peak is while the state is replaced or the output is written. Two sets of best weights may be kept."""
    state_bytes = _STATE_COPY_COUNT * trained_bytes
    return state_bytes + 2 * trained_bytes + max(state_bytes, output_bytes)


def select_trained_scope(teacher_count: int, student: WeightCounts, itemsize: int, memory_bytes: int) -> TrainedScope:
    """Return the largest scope that fits in `memory_bytes`."""
    scopes: tuple[TrainedScope, ...] = ("all", "attention")
    limit = _MAX_WEIGHT_MEMORY_FRACTION * memory_bytes
    fitting = (scope for scope in scopes if estimate_training_memory(teacher_count, student, scope, itemsize) <= limit)
    return next(fitting, "lora")
