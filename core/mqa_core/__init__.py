"""What the three commands share: checkpoints, model families, text, devices, options and errors."""

from mqa_core.errors import InputError, RunError

__all__ = ["InputError", "RunError"]
