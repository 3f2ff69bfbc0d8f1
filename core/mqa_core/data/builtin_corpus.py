"""The text of an encoder-decoder's runs without --data. Such a model cannot write its own sources."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files

from mqa_core.data.chat_requests import generate_requests
from mqa_core.data.corpus import Corpus, Document
from mqa_core.modeling.tokenizer import Tokenizer

BUILTIN_TEXT_NAME = "built-in tasks"
_DOCUMENT_COUNT = 2**20
_EVALUATION_INTERVAL = 5  # Every fifth paragraph is for evaluation alone.
_CONTENT_WORD = re.compile(r"[A-Za-z]{5,}")
_SUBSTITUTION_PROBABILITIES = (0.0, 0.2, 0.4)
_REQUEST_PROBABILITY = 0.25


@dataclass(frozen=True, kw_only=True)
class _BuiltinCorpus(Corpus):
    tokenizer: Tokenizer
    seed: int

    def iterate_documents(self) -> Iterator[Document]:
        """Random words of the vocabulary replace some of the text's, so that training sees more than its few."""
        rng = random.Random(f"built-in text:{self.seed}")
        lines = files(__package__).joinpath("builtin_text.txt").read_text(encoding="utf-8").splitlines()
        paragraphs = [
            line for index, line in enumerate(lines) if (index % _EVALUATION_INTERVAL == 0) == self.for_evaluation
        ]

        def substitute_word(match: re.Match[str]) -> str:
            if rng.random() >= probability:
                return match[0]
            word = self.tokenizer.decode([rng.randrange(self.tokenizer.vocab_size)]).strip()
            return word if word.isalpha() else match[0]

        for _ in range(_DOCUMENT_COUNT):
            probability = 0.0 if self.for_evaluation else rng.choice(_SUBSTITUTION_PROBABILITIES)
            is_request = not self.for_evaluation and rng.random() < _REQUEST_PROBABILITY
            text = generate_requests(1, rng)[0] if is_request else " ".join(rng.sample(paragraphs, 2))
            yield (_CONTENT_WORD.sub(substitute_word, text),)


def create_builtin_corpus(tokenizer: Tokenizer, seed: int, for_evaluation: bool = False) -> Corpus:
    return _BuiltinCorpus(BUILTIN_TEXT_NAME, (), None, None, for_evaluation, tokenizer=tokenizer, seed=seed)
