"""Contexts with facts at known depths and questions at the end, in forms that no calibration or training text has."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mqa_core.modeling.tokenizer import Tokenizer

DEPTH_RANGE_COUNT = 4
_TOKENS_PER_FACT, _MIN_FACT_COUNT, _MAX_FACT_COUNT = 80, 3, 42
_TOWNS = [
    "Aberdeen",
    "Bergen",
    "Cadiz",
    "Dresden",
    "Evora",
    "Florence",
    "Geneva",
    "Hobart",
    "Izmir",
    "Jaipur",
    "Kyoto",
    "Lyon",
    "Malmo",
    "Naples",
    "Odessa",
    "Porto",
    "Quebec",
    "Riga",
    "Seville",
    "Tampa",
    "Utrecht",
    "Verona",
    "Warsaw",
    "York",
]
_ANIMALS = [
    "badger",
    "camel",
    "dolphin",
    "ferret",
    "gecko",
    "heron",
    "jackal",
    "koala",
    "lizard",
    "moose",
    "otter",
    "parrot",
    "salmon",
    "toad",
    "weasel",
    "zebra",
]


def _generate_surname(rng: random.Random) -> str:
    return rng.choice(
        ("Ash", "Brad", "Cald", "Dun", "Fair", "Hal", "Kings", "Mor", "Pen", "Thorn", "Whit")
    ) + rng.choice(("bury", "croft", "field", "ford", "gate", "more", "stead", "wick", "worth"))


class FactKind(NamedTuple):
    prefix: str  # The statement and the question both start with it, and the value follows.
    generate_value: Callable[[random.Random], str]


FACT_KINDS = (
    FactKind("Parcels for {} travel on waybill", lambda rng: str(rng.randrange(1000, 10000))),
    FactKind("The lighthouse keeper of {} is Captain", _generate_surname),
    FactKind("Visitors to {} must whisper", lambda rng: " ".join(rng.sample(_ANIMALS, 2))),
)


@dataclass(frozen=True)
class RetrievalContext:
    ids: list[int]
    answer_spans: list[range]  # In the order of the questions.
    depths: list[float]  # Of each answer's fact: 0 is the start of the context, and 1 its end.


def build_context(
    tokenizer: Tokenizer, filler: Sequence[int], length: int, rng: random.Random
) -> RetrievalContext | None:
    """Return None if no fact fits in `length` tokens."""
    fact_count = min(_MAX_FACT_COUNT, max(_MIN_FACT_COUNT, length // _TOKENS_PER_FACT))
    towns = [rng.sample(_TOWNS, len(_TOWNS)) for _ in FACT_KINDS]
    facts, filler_length = [], length - len(tokenizer.bos_prefix) - len(tokenizer.separator)
    for index in range(fact_count):
        kind, town = FACT_KINDS[index % len(FACT_KINDS)], towns[index % len(FACT_KINDS)].pop()
        prefix, value = "\n" + kind.prefix.format(town), kind.generate_value(rng)
        ids = tokenizer.encode(f"{prefix} {value}.")
        if 2 * len(ids) < filler_length:
            facts.append((ids, range(len(tokenizer.encode(prefix)), len(tokenizer.encode(f"{prefix} {value}")))))
            filler_length -= 2 * len(ids)
    if not facts:
        return None
    rng.shuffle(facts)
    start = rng.randrange(len(filler))
    text = [filler[(start + index) % len(filler)] for index in range(filler_length)]
    ids, offset, depths = list(tokenizer.bos_prefix), 0, []
    for index, (fact_ids, _) in enumerate(facts):
        depths.append((index + 0.5) / len(facts))
        ids += text[offset : (offset := int(depths[-1] * filler_length))] + fact_ids
    ids += text[offset:] + tokenizer.separator
    order, spans = rng.sample(range(len(facts)), len(facts)), []
    for fact_ids, span in map(facts.__getitem__, order):
        spans.append(range(len(ids) + span.start, len(ids) + span.stop))
        ids += fact_ids
    return RetrievalContext(ids, spans, [depths[index] for index in order])


def build_contexts(
    tokenizer: Tokenizer, filler: Sequence[int], length: int, answer_count: int, seed: int
) -> list[RetrievalContext]:
    """Return contexts with at least `answer_count` answers in all, or [] if `length` is too short."""
    rng, contexts = random.Random(f"evaluation retrieval {length}:{seed}"), list[RetrievalContext]()
    while sum(len(context.depths) for context in contexts) < answer_count:
        if (context := build_context(tokenizer, filler, length, rng)) is None:
            break
        contexts.append(context)
    return contexts
