"""The interface of a layerwise stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch

from mqa_convert.fit.acceptance import Check
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.layerwise.reconstruction import LayerReconstruction
from mqa_convert.fit.resume import LayerwiseState
from mqa_convert.fit.sinks.detection import FirstTokenStats
from mqa_convert.fit.solvers.attention_weights import AttentionWeights


@dataclass
class LayerFit:
    """The progress of one layer through its stages."""

    config: FitConfig
    problem: LayerReconstruction
    first_token: FirstTokenStats
    layerwise_state: LayerwiseState
    generator: torch.Generator
    weights: AttentionWeights  # The last accepted ones.
    gains: dict[str, float] = field(default_factory=dict)  # The relative error reduction of each stage's last run.

    @property
    def error(self) -> float:
        return self.problem.compute_validation_error(self.weights)

    @property
    def is_converged(self) -> bool:
        """Whether the last QK tuning gained too little for the inexpensive stages to run again."""
        return self.gains.get("tune_query_key", 1.0) < self.config.layer_tuning.min_repeat_gain


class Stage(ABC):
    """One instance serves every run of the stage in one layer."""

    def __init__(self, fit: LayerFit) -> None:
        self.fit = fit
        self.was_accepted = True  # Of the last run.

    def is_needed(self) -> bool:
        return True

    @abstractmethod
    def propose_weights(self) -> AttentionWeights:
        """Return a candidate to replace `fit.weights`."""

    def get_checks(self, candidate: AttentionWeights) -> list[Check]:
        return [Check("error", self.fit.error, self.fit.problem.compute_validation_error(candidate))]
