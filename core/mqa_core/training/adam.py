"""Fused Adam, with optional Kahan compensation and state that can be kept in a TensorCache."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from mqa_core.runtime.compilation import compile_if
from mqa_core.storage.tensor_cache import TensorCache

AdamState = dict[str, Tensor]


@dataclass(frozen=True)
class AdamConfig:
    # With a larger second beta, one step's change to the second moment is below bfloat16's resolution.
    betas: tuple[float, float] = (0.9, 0.97)
    epsilon: float = 1e-8
    # Keep the part of each update that a 16-bit weight cannot hold, in place of a float32 copy.
    use_compensation: bool = False
    use_compile: bool = False

    def create_state(self, weight: Tensor) -> AdamState:
        is_compensated = self.use_compensation and weight.dtype != torch.float32
        names = ("exp_avg", "exp_avg_sq", "compensation") if is_compensated else ("exp_avg", "exp_avg_sq")
        return {name: torch.zeros_like(weight) for name in names} | {"step": torch.zeros((), device=weight.device)}


def _apply_compensation(weight: Tensor, compensation: Tensor) -> None:
    """Move as much of `compensation` into `weight` as its dtype holds."""
    updated = weight + compensation
    compensation += weight - updated
    weight.copy_(updated)


@torch.no_grad()
def _apply_adam(
    weights: list[Tensor], gradients: list[Tensor], states: list[AdamState], learning_rate: float, config: AdamConfig
) -> None:
    """Update `weights` and `states` in place."""
    adam(
        [state.get("compensation", weight) for weight, state in zip(weights, states, strict=True)],
        gradients,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        fused=True,
        amsgrad=False,
        beta1=config.betas[0],
        beta2=config.betas[1],
        lr=learning_rate,
        weight_decay=0.0,
        eps=config.epsilon,
        maximize=False,
    )
    # A fused kernel would otherwise skip the rounding of `updated`, and the compensation would always be zero.
    apply = compile_if(config.use_compile, _apply_compensation, dynamic=True, emulate_precision_casts=True)
    for weight, state in zip(weights, states, strict=True):
        if "compensation" in state:
            apply(
                *(
                    tensor.detach().view(-1) if config.use_compile else tensor
                    for tensor in (weight, state["compensation"])
                )
            )


class Adam(torch.optim.Optimizer):
    """A parameter group may have an `lr_scale`, which multiplies its `lr`."""

    def __init__(self, parameters: Iterable[Any], config: AdamConfig) -> None:
        super().__init__(parameters, {"lr": 0.0, "lr_scale": 1.0})
        self._config = config

    def get_state(self, weight: Tensor) -> AdamState:
        if not self.state[weight]:
            self.state[weight] = self._config.create_state(weight)
        return self.state[weight]

    def set_learning_rate(self, learning_rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = learning_rate

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            # One at a time on a CPU, so that a tensor is still in cache when its compensation is applied.
            for batch in [[weight] for weight in weights] if weights[0].is_cpu else [weights]:
                gradients, states = [weight.grad for weight in batch], list(map(self.get_state, batch))
                _apply_adam(batch, gradients, states, group["lr_scale"] * group["lr"], self._config)


def update_cached_parameter(
    cache: TensorCache, key: Hashable, gradient: Tensor, learning_rate: float, config: AdamConfig
) -> None:
    """Apply one step to `cache[key]`, which starts at zero in the shape of `gradient`. Its state is cached too."""
    if key in cache:
        weight = cache[key]
        state = {name: cache[key, name] for name in config.create_state(gradient.new_empty(0))}
    else:
        weight, state = torch.zeros_like(gradient), config.create_state(gradient)
    _apply_adam([weight], [gradient], [state], learning_rate, config)
    cache[key] = weight
    for name, tensor in state.items():
        cache[key, name] = tensor
