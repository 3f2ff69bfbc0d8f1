"""Capture how a model calls its modules, and override what they return."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class ForwardArguments:
    """All arguments except the hidden states: masks, RoPE tables and whatever else a family passes."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def call_module(self, module: nn.Module, hidden: Tensor) -> Any:
        return module(hidden, *self.args, **self.kwargs)


def split_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ForwardArguments]:
    other_kwargs = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    return args[0] if args else kwargs["hidden_states"], ForwardArguments(args[1:], other_kwargs)


class StopForward(Exception):
    """Aborts a forward pass once the required values are captured."""


def capture_arguments(module: nn.Module, run_forward: Callable[[], object]) -> tuple[Tensor, ForwardArguments]:
    """Abort `run_forward` when it calls `module`, and return the arguments of that call."""

    def stop_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise StopForward(split_arguments(args, kwargs))

    with module.register_forward_pre_hook(stop_forward, with_kwargs=True):
        try:
            run_forward()
        except StopForward as stop:
            return stop.args[0]
    raise AssertionError(f"{type(module).__name__} was never called")


def get_first_tensor(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs[0] if isinstance(outputs, tuple) else outputs


@contextmanager
def capture_tensors(*modules: nn.Module, inputs: bool = False) -> Iterator[list[Tensor]]:
    """Yield a list that receives the first output of each call of `modules`, or the first input."""
    captured: list[Tensor] = []

    def append_tensor(_: nn.Module, args: Any, outputs: Any) -> None:
        captured.append(get_first_tensor(args if inputs else outputs))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(append_tensor))
        yield captured


@contextmanager
def override_forward(overrides: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in overrides.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in overrides:
            del module.forward
