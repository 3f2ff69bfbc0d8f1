"""Split a token stream into held-out and training text, and into windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice

MAX_HELD_OUT_TOKENS = 4096
HELD_OUT_DIVISOR = 16
_MIN_HELD_OUT_TOKENS = 512


def count_held_out_tokens(token_count: int) -> int:
    """Return the length of the prefix that neither the fit nor distillation trains on."""
    return min(MAX_HELD_OUT_TOKENS, max(_MIN_HELD_OUT_TOKENS, token_count // HELD_OUT_DIVISOR))


def prepend_bos(bos: list[int], window: list[int]) -> list[int]:
    """Return `window` at its own length, with `bos` at its start exactly once."""
    return window if window[: len(bos)] == bos else (bos + window)[: len(window)]


def split_windows(tokens: list[int], length: int, stride: int | None = None) -> list[list[int]]:
    """Return the full windows that start every `stride` tokens, by default without overlap."""
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, stride or length)]


@dataclass(frozen=True)
class ScoringWindow:
    """The tokens from `first_scored_index` on are scored. Those before it are context."""

    ids: list[int]
    first_scored_index: int
    assistant_mask: list[bool] | None = None  # For a conversation: which of `ids` the assistant wrote.


def iterate_scoring_windows(tokens: Iterable[int], length: int, stride: int, bos: list[int]) -> Iterator[ScoringWindow]:
    """Yield `bos` and text, up to `length` tokens in all, so that no token is scored twice."""
    stream, text_length = iter(tokens), length - len(bos)
    text: list[int] = []
    while new_tokens := list(islice(stream, text_length - len(text))):
        context_length, text = len(text), text + new_tokens
        prefix = [] if text[: len(bos)] == bos else bos
        window = ScoringWindow(prefix + text, max(1, len(prefix) + context_length))
        if window.first_scored_index < len(window.ids):
            yield window
        text = text[stride:]


def batch_windows(
    windows: Iterable[ScoringWindow], batch_size: int, allow_padding: bool
) -> Iterator[list[ScoringWindow]]:
    """Without `allow_padding`, each batch has windows of one length."""
    for _, group in groupby(windows, key=lambda window: allow_padding or len(window.ids)):
        while batch := list(islice(group, batch_size)):
            yield batch
