"""Turn plain text into sources for an encoder-decoder.

The teacher writes their targets. The text's own would suit only some models: Flan-T5 no longer fills in spans.
"""

import random
import re
from collections.abc import Iterable, Iterator

from mqa_core.data.conversations import Conversation, create_request

_SENTENCE = re.compile(r"\S[^\n]{0,400}?(?:[.!?](?=\s)|[。\uff01\uff1f]|$)|\S[^\n]{0,400}", re.MULTILINE)
_WORD = re.compile(r"\S{1,24}\s*")  # Also splits scripts that have no spaces.
_SPAN_CORRUPTION_FRACTION = 0.3
_SPAN_PROBABILITY, _MAX_SPAN_WORDS, _SENTINEL_COUNT = 0.1, 4, 100
_MIN_CHARACTERS, _SHORT_CHARACTERS, _LONG_CHARACTERS = 20, 150, 1000
# The forms of T5's other supervised tasks, of Flan's instructions, and of a fine-tuned model without a prefix.
_TEMPLATES = (
    "{}",
    "question: What is described? context: {}",
    "sst2 sentence: {}",
    "Write a question about this text: {}",
    "{} What happens next?",
    "Rewrite in other words: {}",
)


def _corrupt_spans(text: str, rng: random.Random) -> str:
    """Return a source for T5's pretraining task, in which sentinels replace at least one span of words."""
    words, source, index, span_count = _WORD.findall(text), "", 0, 0
    forced_index = rng.randrange(len(words))
    while index < len(words):
        if span_count < _SENTINEL_COUNT - 1 and (index == forced_index or rng.random() < _SPAN_PROBABILITY):
            source += f"<extra_id_{span_count}> "
            index, span_count = index + rng.randint(1, _MAX_SPAN_WORDS), span_count + 1
        source, index = source + "".join(words[index : index + 1]), index + 1
    return source.strip()


def iterate_text_tasks(chunks: Iterable[str], task_prefixes: list[str], rng: random.Random) -> Iterator[Conversation]:
    """Split the text into passages, and yield a source for each."""
    sentences = (match[0] for chunk in chunks for match in _SENTENCE.finditer(chunk))
    for passage in sentences:
        template = None
        if rng.random() > _SPAN_CORRUPTION_FRACTION:
            template = rng.choice([*(f"{prefix}{{}}" for prefix in task_prefixes), rng.choice(_TEMPLATES)])
        is_long = template is None or template.startswith("summar")
        length = rng.randint(_MIN_CHARACTERS, _LONG_CHARACTERS if is_long else _SHORT_CHARACTERS)
        while len(passage) < length and (sentence := next(sentences, None)):
            passage += " " + sentence
        yield create_request(_corrupt_spans(passage, rng) if template is None else template.replace("{}", passage))
