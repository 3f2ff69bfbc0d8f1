"""The one rule that accepts or rejects the result of a stage."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mqa_core.reporting import logger


class Check(NamedTuple):
    """A validation metric before and after a stage. It must decrease or, if there is a `limit`, not exceed that."""

    metric: str
    before: float
    after: float
    limit: float | None = None

    @property
    def is_passed(self) -> bool:
        return self.after < self.before if self.limit is None else self.after <= self.limit  # NaN fails both.


class StageResult(NamedTuple):
    layer_index: int | None  # None for all layers.
    stage: str
    checks: list[Check]
    is_accepted: bool


@dataclass
class StageLog:
    results: list[StageResult] = field(default_factory=list)

    def accept_if_passed(self, layer_index: int | None, stage: str, checks: list[Check]) -> bool:
        """Record the stage, and return whether all its `checks` passed."""
        is_accepted = all(check.is_passed for check in checks)
        self.results.append(StageResult(layer_index, stage, checks, is_accepted))
        scope = "All layers" if layer_index is None else f"Layer {layer_index}"
        metrics = ", ".join(f"{check.metric} {check.before:.4f} -> {check.after:.4f}" for check in checks)
        logger.debug(f"{scope}, {stage}: held-out {metrics} ({'accepted' if is_accepted else 'rejected'})")
        return is_accepted
