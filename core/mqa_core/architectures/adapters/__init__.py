"""A class with no KV-head setting is adapted to a class that has one and computes the same function."""

import importlib
from typing import Any, Protocol, cast

from mqa_core.architectures.family import Config

# Each is the name of a module in this package.
ADAPTED_MODEL_TYPES = ("gpt2", "gpt_neox", "gptj", "mt5", "opt", "t5")


class Adapter(Protocol):
    def adapt_config(self, old: Config) -> Config: ...

    def adapt_tensors(self, old: dict[str, Any], source: Config) -> dict[str, Any]: ...


def import_adapter(model_type: str) -> Adapter:
    """Adapters import numpy, so they are imported on demand."""
    return cast(Adapter, importlib.import_module(f"{__name__}.{model_type}"))
