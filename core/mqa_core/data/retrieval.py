"""Windows in which some tokens can be predicted only by retrieving them from earlier in the window.

Ordinary text rarely activates the attention heads that retrieve, so a conversion that sees only such text loses them.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mqa_core.data.retrieval_facts import (
    TRAINING_TEMPLATES,
    VALIDATION_TEMPLATES,
    VALUE_GENERATORS,
    generate_similar_keys,
)
from mqa_core.modeling.tokenizer import PAIR_TOKENS, Tokenizer

_FACT_FRACTION = 0.5  # Of a window's tokens. The rest is filler.
_QUOTATION_CUE_TOKENS = 3
_VALIDATION_WINDOW_TOKENS = 1024
_POSITION_OFFSETS = (256, 512, 1024, 2048, 3072)


class RetrievalWindow(NamedTuple):
    ids: list[int]
    answer_mask: list[bool]  # True at the tokens that must be retrieved.

    @property
    def target_mask(self) -> list[bool]:
        """True at the positions that predict those tokens."""
        return [*self.answer_mask[1:], False]


@dataclass(frozen=True)
class RetrievalWindowBuilder:
    tokenizer: Tokenizer
    filler: Sequence[int]  # Ordinary text.
    rng: random.Random
    templates: Sequence[tuple[str, str]] = TRAINING_TEMPLATES

    def _draw_filler(self, length: int) -> list[int]:
        start = self.rng.randrange(len(self.filler))
        return [self.filler[(start + index) % len(self.filler)] for index in range(length)]

    def _encode_fact(self, template: str, key: str, value: str, is_answer: bool) -> RetrievalWindow:
        encode, (prefix, suffix) = self.tokenizer.encode, template.replace("{key}", key).split("{value}")
        start, stop = len(encode(f"\n{prefix}".rstrip(" "))), len(encode(f"\n{prefix}{value}"))
        ids = encode(f"\n{prefix}{value}{suffix}\n")
        return RetrievalWindow(ids, [is_answer and start <= index < stop for index in range(len(ids))])

    def _iterate_span_pairs(self, max_quotation_length: int) -> Iterator[tuple[RetrievalWindow, RetrievalWindow]]:
        """Yield statements with their repetitions: several of one form, then a quotation, and so on."""
        rng = self.rng
        while True:
            (statement, repetition), generate_value = rng.choice(self.templates), rng.choice(VALUE_GENERATORS)
            for key in generate_similar_keys(rng.randint(3, 7), rng):
                value = generate_value(rng)
                yield self._encode_fact(statement, key, value, False), self._encode_fact(repetition, key, value, True)
            quotation = self._draw_filler(min(max_quotation_length, rng.randint(8, 16)))
            answer_mask = [index >= _QUOTATION_CUE_TOKENS for index in range(len(quotation))]
            yield RetrievalWindow(quotation, [False] * len(quotation)), RetrievalWindow(quotation, answer_mask)

    def build_window(self, length: int) -> RetrievalWindow:
        """An encoder-decoder gets the statements in its source, and the repetitions as its target."""
        rng, prefix, separator = self.rng, self.tokenizer.bos_prefix, self.tokenizer.separator
        filler_length = length - len(prefix) - len(separator)
        spans = [(1.0, RetrievalWindow(separator, [False] * len(separator)))]
        for statement, repetition in self._iterate_span_pairs(max(1, length // 8)):
            if filler_length <= max(2, (1 - _FACT_FRACTION) * length):
                break
            if (pair_length := len(statement.ids) + len(repetition.ids)) <= filler_length:
                filler_length -= pair_length
                # Most statements come early and most repetitions late, so that distances are long and keys compete.
                position = 0.02 + 0.6 * rng.random()
                distance = (1 - position) * rng.random() ** 2
                spans += [(position, statement), (1 + distance if separator else 1 - distance, repetition)]
        filler, start = self._draw_filler(filler_length), 0
        ids, answer_mask = list(prefix), [False] * len(prefix)
        for position, span in sorted(spans):
            stop = int(min(position, 1) * filler_length)
            ids += filler[start:stop] + span.ids
            answer_mask += [False] * (stop - start) + span.answer_mask
            start = stop
        return RetrievalWindow(ids, answer_mask)


def draw_position_offset(length: int, context_length: int, rng: random.Random) -> int:
    """Return a gap for the middle of a window, which gives it the RoPE phases of retrieval over a longer distance."""
    return min(rng.choice(_POSITION_OFFSETS), context_length - length)


def build_validation_windows(
    tokenizer: Tokenizer, filler: Sequence[int], token_count: int, context_length: int, seed: int
) -> list[RetrievalWindow]:
    """`filler` is held-out text. Its document separators are removed, since few models retrieve across them."""
    filler = tokenizer.remove_special_tokens(filler)
    max_length = PAIR_TOKENS if tokenizer.is_encoder_decoder else _VALIDATION_WINDOW_TOKENS
    length = min(max_length, token_count, context_length)
    builder = RetrievalWindowBuilder(
        tokenizer, filler, random.Random(f"held-out retrieval:{seed}"), VALIDATION_TEMPLATES
    )
    return [builder.build_window(length) for _ in range(token_count // length)]
