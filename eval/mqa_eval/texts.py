"""The texts to score: the user's, or the teacher's samples."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import length_hint
from typing import Any

from mqa_core.data.builtin_corpus import create_builtin_corpus
from mqa_core.data.chat_encoding import EncodedChat, encode_conversation
from mqa_core.data.conversations import Conversation
from mqa_core.data.corpus import Corpus
from mqa_core.data.generation import SAMPLED_TEXT_NAME, sample_text
from mqa_core.data.tokenization import (
    inspect_conversations,
    iterate_joined_tokens,
    iterate_model_documents,
    iterate_pairs,
)
from mqa_core.data.windows import ScoringWindow, iterate_scoring_windows
from mqa_core.errors import InputError
from mqa_core.modeling.loading import Model
from mqa_core.modeling.pair_completion import complete_pairs
from mqa_core.modeling.tokenizer import PairTokenizer, Tokenizer
from mqa_eval.options import DEFAULT_SAMPLED_TOKENS


@dataclass(frozen=True)
class EvaluationText:
    name: str
    windows: Iterator[ScoringWindow]
    corpus: Corpus | None = None


def _iterate_chat_windows(
    chat: EncodedChat, tokenizer: Tokenizer, seq_len: int, stride: int
) -> Iterator[ScoringWindow]:
    bos_indices = list(range(len(tokenizer.bos_prefix)))
    for window in iterate_scoring_windows(range(len(bos_indices), len(chat.ids)), seq_len, stride, bos_indices):
        ids, mask = [chat.ids[index] for index in window.ids], [chat.assistant_mask[index] for index in window.ids]
        yield ScoringWindow(ids, window.first_scored_index, mask)


def _iterate_windows(
    corpus: Corpus, tokenizer: Tokenizer, seq_len: int, stride: int, max_tokens: int | None
) -> Iterator[ScoringWindow]:
    """Consecutive texts are joined. A conversation is scored apart from all others."""
    budget = iter(range(max_tokens or sys.maxsize))  # Each token takes one entry.

    def limit_tokens(tokens: Iterable[int]) -> Iterator[int]:
        return (token for token, _ in zip(tokens, budget, strict=False))

    documents: Iterator[Any] = iterate_model_documents(corpus, tokenizer)
    for is_chat, group in groupby(documents, lambda document: isinstance(document, Conversation)):
        for part in group if is_chat else [group]:
            if isinstance(part, Conversation):
                chat = encode_conversation(tokenizer, part)
                yield from _iterate_chat_windows(
                    chat._replace(ids=list(limit_tokens(chat.ids))), tokenizer, seq_len, stride
                )
            else:
                tokens = limit_tokens(iterate_joined_tokens(part, tokenizer))
                yield from iterate_scoring_windows(tokens, seq_len, stride, tokenizer.bos_prefix)
            if not length_hint(budget):
                return


def open_text(
    corpus: Corpus, tokenizer: Tokenizer, seq_len: int, stride: int, max_tokens: int | None
) -> EvaluationText:
    iterate_windows = partial(_iterate_windows, corpus, tokenizer, seq_len, stride, max_tokens)
    inspect_conversations(corpus, tokenizer)

    if not any(tokenizer.decode(window.ids, skip_special_tokens=True).strip() for window in iterate_windows()):
        raise InputError(f"The data {corpus.name} is empty or too short to score.")
    return EvaluationText(corpus.name, iterate_windows(), corpus)


def open_pairs(
    corpus: Corpus, teacher: Model, tokenizer: PairTokenizer, seq_len: int, max_tokens: int | None, seed: int
) -> EvaluationText:
    """Only the targets are scored. The `teacher` writes those that are missing, as the windows are read."""
    pairs = complete_pairs(
        teacher, tokenizer, iterate_pairs(corpus, tokenizer), max_tokens or sys.maxsize, seq_len, seed
    )
    windows = (ScoringWindow(ids, tokenizer.count_source_tokens(ids) + 1) for ids in pairs)
    return EvaluationText(corpus.name, (item for item in windows if item.first_scored_index < len(item.ids)), corpus)


def sample_evaluation_text(
    teacher: Model, tokenizer: Tokenizer, seq_len: int, max_tokens: int | None, seed: int
) -> EvaluationText:
    token_count = max_tokens or DEFAULT_SAMPLED_TOKENS
    if isinstance(tokenizer, PairTokenizer):
        corpus = create_builtin_corpus(tokenizer, seed, for_evaluation=True)
        return replace(open_pairs(corpus, teacher, tokenizer, seq_len, token_count, seed), corpus=None)
    length = min(seq_len, token_count)
    samples = sample_text(teacher, tokenizer, -(-token_count // length), length, seed, "evaluation")
    rows = samples.flatten()[:token_count].split(length)
    return EvaluationText(SAMPLED_TEXT_NAME, (ScoringWindow(row.tolist(), 1) for row in rows if len(row) > 1))
