"""The size of a KV cache."""

from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "int8": 1, "int4": 0.5}


def get_serving_dtype(stored_dtype: str) -> str:
    """Return the dtype in which a model is served by default, which is also that of its cache."""
    return stored_dtype if stored_dtype in DTYPE_BYTES else "float16"


@dataclass(frozen=True)
class CacheLayout:
    """Each list has one entry for each layer. A window of None is full attention."""

    values_per_token: list[int]
    windows: list[int | None]

    def compute_bytes(self, token_count: int, dtype: str) -> int:
        """Return the size for one sequence. A sliding layer holds at most its window."""
        layers = zip(self.values_per_token, self.windows, strict=True)
        return int(
            DTYPE_BYTES[dtype] * sum(values * min(token_count, window or token_count) for values, window in layers)
        )
