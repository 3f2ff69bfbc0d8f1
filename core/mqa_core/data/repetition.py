"""Repetition in generated text."""

_NGRAM_SIZE, _TAIL_TOKENS, _MIN_LOOP_TOKENS = 4, 64, 24
_MIN_REPEATED_FRACTION = 0.75  # Less than 1, since a loop may number its items.


def mark_repeated_tokens(ids: list[int]) -> list[bool]:
    """True at each token that completes an n-gram which occurred earlier."""
    first_indices: dict[tuple[int, ...], int] = {}
    ngrams = (tuple(ids[max(0, stop - _NGRAM_SIZE) : stop]) for stop in range(1, len(ids) + 1))
    return [first_indices.setdefault(ngram, index) < index for index, ngram in enumerate(ngrams)]


def is_looping(ids: list[int]) -> bool:
    """Whether most of the tail of a response, at most its second half, is repeated."""
    tail_count = min(_TAIL_TOKENS, len(ids) // 2)
    repeated_count = sum(mark_repeated_tokens(ids)[-tail_count:])
    return len(ids) >= _MIN_LOOP_TOKENS and repeated_count >= _MIN_REPEATED_FRACTION * tail_count
