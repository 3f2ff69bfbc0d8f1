"""Every setting of the fit. It is internal: benchmarks/ablation.py changes it, and no option does."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any


@dataclass(frozen=True)
class CalibrationConfig:
    batch_tokens: int = 512
    window_tokens: int = 256
    # Beyond this many batches, batches grow in place of their number, so that a GPU is not limited by launches.
    max_batch_count: int = 128
    max_batch_multiplier: int = 16
    max_bundled_fraction: float = 0.25
    # Windows are drawn from this multiple of the required text, so that they come from more documents.
    oversampling: int = 4
    # Position offsets let a short window have the RoPE phases of a long one.
    offset_fraction: float = 0.5
    offset_count: int = 32  # Each has its own masks and RoPE tables in memory.
    max_position: int = 4096
    substitution_probability: float = 0.3
    substituted_token_count: int = 8

    def get_batch_multiplier(self, token_count: int) -> int:
        return min(self.max_batch_multiplier, max(1, token_count // (self.max_batch_count * self.batch_tokens)))


@dataclass(frozen=True)
class RetrievalConfig:
    fraction: float = 0.1875  # Of the calibration tokens.
    window_lengths: tuple[int, ...] = (512, 512, 1024)
    sensitivity_token_count: int = 2048
    validation_token_ratio: int = 2  # To the held-out text.
    # A head's sensitivity is multiplied by 1 + this * its gradient energy on answers over that on text.
    head_weight: float = 10.0
    fisher_weight: float = 0.5  # Of the answers' Fisher matrix, relative to the text's.
    answer_weight: float = 3.0  # Of an answer token in the end-to-end loss. In the layerwise loss it only added drift.


@dataclass(frozen=True)
class SensitivityConfig:
    token_count: int = 2048
    max_gradient_ratio: float = 2.0  # To the median token's gradient.


@dataclass(frozen=True)
class MergeConfig:
    whitening_damping: float = 0.1  # Times the mean eigenvalue.
    # A sharp head has small gradients but still fails under a large error, so key importance is compressed.
    key_importance_exponent: float = 0.5
    min_importance: float = 0.01
    # Mean distances between query and key, in tokens, over which attention scores are preserved.
    # Shorter ones lower the drift, but lose retrieval at 4,096 tokens.
    relative_distances: tuple[int, ...] = (4, 32, 256, 2048)
    als_iteration_count: int = 20
    # For the scales that put merged heads back under Q and K norms.
    norm_sample_tokens: int = 1024
    norm_step_count: int = 25
    lossless_tolerance: float = 1e-3


@dataclass(frozen=True)
class ReconstructionConfig:
    error_cap: float = 1.5  # Times the median token's error.
    short_window_weight: float = 0.25  # In the validation error.
    # In tokens per unknown, so that the prior fades as the text grows.
    ridge_strengths: tuple[float, ...] = (2, 8, 32)


@dataclass(frozen=True)
class LayerTuningConfig:
    learning_rate: float = 0.1  # Times `compute_lr_scale`.
    # Below this error, the QK rate falls in proportion: the noise of a full step would exceed its gain.
    full_rate_error: float = 0.1
    query_key_momentum: float = 0.5  # All batches have similar gradients, so a higher momentum only lags.
    min_repeat_gain: float = 0.02  # Of QK tuning, for it and the output refit to run again.
    short_steps_per_text_step: float = 0.75
    # Tuning all projections costs four times as much as QK tuning, and adds to it only in the first layers.
    min_gain: float = 0.01
    max_layers_without_improvement: int = 2


@dataclass(frozen=True)
class SinkConfig:
    short_window_lengths: tuple[int, ...] = (1, 1, 2, 2, 4, 16)
    # A layer builds a sink if it multiplies the first token's norm by this, up to this multiple of other tokens'.
    min_norm_growth: float = 3
    min_norm_ratio: float = 20
    # The error that the repair may leave, and the change that tuning may add, as fractions of a sink's norm.
    tolerance: float = 0.25
    repair_steps: int = 96
    samples_per_step: int = 3
    sample_tokens: int = 32
    sample_weight: float = 4  # Relative to a token of text.
    text_step_interval: int = 3
    max_error_increase: float = 0.1  # Of the layer's validation error. A lost sink costs far more.
    max_false_sink_increase: float = 0.005  # As a fraction of the validation tokens.
    check_interval: int = 8  # In end-to-end steps.


@dataclass(frozen=True)
class EndToEndConfig:
    learning_rate: float = 0.1  # 0 skips the stage.
    weight_lr_multiplier: float = 1.0
    head_scale_lr_multiplier: float = 0.2
    # Below this KL, the rate falls in proportion: the noise of a full step would exceed its gain.
    full_rate_kl: float = 0.5
    warmup_steps: int = 8
    # Further text for this stage alone, as a multiple of --tokens. It costs less here than in the layerwise stages.
    extra_token_ratio: float = 1.0


@dataclass(frozen=True)
class FitConfig:
    # Keys of `layerwise.fit_layer.STAGES`, in order. Each stage decides whether a layer needs it.
    layer_stages: tuple[str, ...] = (
        *("refit_output", "tune_query_key") * 2,
        "tune_attention",
        *("repair_sinks",) * 3,
    )
    # Of a gradient stage's update. Its gain is of first order in its size, and its noise of second.
    max_halving_count: int = 2
    calibration: CalibrationConfig = field(default_factory=CalibrationConfig)
    retrieval: RetrievalConfig = field(default_factory=RetrievalConfig)
    sensitivity: SensitivityConfig = field(default_factory=SensitivityConfig)
    merge: MergeConfig = field(default_factory=MergeConfig)
    reconstruction: ReconstructionConfig = field(default_factory=ReconstructionConfig)
    layer_tuning: LayerTuningConfig = field(default_factory=LayerTuningConfig)
    sinks: SinkConfig = field(default_factory=SinkConfig)
    end_to_end: EndToEndConfig = field(default_factory=EndToEndConfig)
    cache_memory_bytes: int | None = None  # By default, chosen from the device. It does not affect the result.


def override_config[Config](config: Config, overrides: dict[str, Any]) -> Config:
    """Return `config` with fields replaced by dotted name, such as "merge.als_iteration_count"."""
    result: Any = config
    for path, value in overrides.items():
        name, _, subpath = path.partition(".")
        names = [entry.name for entry in fields(result)] if is_dataclass(result) else []
        if name not in names:
            raise KeyError(f"{type(result).__name__} has no field {name!r}. It has: {', '.join(names)}.")
        value = override_config(getattr(result, name), {subpath: value}) if subpath else value
        result = replace(result, **{name: value})
    return result
