"""Write each step's metrics to a JSON Lines file and to the trackers of --log-with."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from accelerate import Accelerator

from mqa_distill.train_state import TrainState


@dataclass(frozen=True)
class MetricsLog:
    path: Path
    accelerator: Accelerator
    step_tokens: int

    def append(self, state: TrainState, metrics: dict[str, float]) -> None:
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.accelerator.log(metrics, step=state.step)
        if self.accelerator.is_main_process:
            line = json.dumps({"step": state.step, "tokens": state.step * self.step_tokens} | metrics) + "\n"
            with self.path.open("ab") as file:
                file.truncate(state.metrics_bytes)  # Drops the steps that a resumed run repeats.
                file.write(line.encode())
            state.metrics_bytes += len(line)
