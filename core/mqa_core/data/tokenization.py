"""Tokenize documents as a stream, reading no more of them than is consumed."""

import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from mqa_core.data.conversations import Conversation
from mqa_core.data.corpus import Corpus, Document
from mqa_core.data.text_tasks import iterate_text_tasks
from mqa_core.errors import InputError
from mqa_core.modeling.tokenizer import PairTokenizer, Tokenizer
from mqa_core.reporting import logger

_CONTEXT_CHARACTERS = 64
_INSPECTED_ROWS = 1000
# Tokenizers do not merge across the end of a word that whitespace follows.
_LAST_WORD_END = re.compile(r".*\w(?=\s)", re.DOTALL)


def encode_chunks(tokenizer: Tokenizer, chunks: Iterable[str], segment_characters: int = 2**14) -> Iterator[list[int]]:
    """Yield the ids of the concatenated `chunks`, in segments of at most `segment_characters`."""
    context, pending = "", ""

    def encode_segment(text: str) -> list[int]:
        # With its left context, a segment does not gain the space that SentencePiece prepends to a text.
        return tokenizer.encode(context + text)[len(tokenizer.encode(context)) if context else 0 :]

    for chunk in chunks:
        pending += chunk
        start = 0
        while len(pending) - start > segment_characters:
            word_end = _LAST_WORD_END.match(pending, start, start + segment_characters)
            stop = word_end.end() if word_end else start + segment_characters
            yield encode_segment(pending[start:stop])
            context, start = pending[start:stop][-_CONTEXT_CHARACTERS:] if word_end else "", stop
        pending = pending[start:]
    if pending:
        yield encode_segment(pending)


def iterate_pairs(corpus: Corpus, tokenizer: PairTokenizer) -> Iterator[Conversation]:
    """Plain text gives sources that have no target yet."""
    rng = random.Random("pairs")
    for document in corpus.iterate_documents():
        yield from (
            [document]
            if isinstance(document, Conversation)
            else iterate_text_tasks(document, tokenizer.task_prefixes, rng)
        )


def iterate_model_documents(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[Document]:
    """Without a chat template, a prompt and its answer are plain text. An encoder-decoder gets only pairs."""
    if isinstance(tokenizer, PairTokenizer):
        yield from iterate_pairs(corpus, tokenizer)
        return
    for document in corpus.iterate_documents():
        if isinstance(document, Conversation) and document.plain_text and not tokenizer.has_chat_template:
            yield (document.plain_text,)
        else:
            yield document


def _drops_tool_calls(tokenizer: Tokenizer, conversation: Conversation) -> bool:
    messages = [{key: value for key, value in item.items() if key != "tool_calls"} for item in conversation.messages]
    if messages == conversation.messages:
        return False
    text = tokenizer.render_chat(conversation)
    with suppress(InputError):
        return text == tokenizer.render_chat(replace(conversation, messages=messages))
    return False


def inspect_conversations(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    """Return whether the first rows of `corpus` have conversations, and warn if the template drops tool calls."""
    documents = list(islice(iterate_model_documents(corpus, tokenizer), _INSPECTED_ROWS))
    conversations = [document for document in documents if isinstance(document, Conversation)]
    if dropped := [item for item in conversations if _drops_tool_calls(tokenizer, item)]:
        call_count = sum(len(message.get("tool_calls", ())) for item in dropped for message in item.messages)
        logger.warning(
            f"The chat template drops {call_count:,} tool calls, in {len(dropped):,} "
            f"of the first {len(documents):,} rows of {corpus.name}."
        )
    return bool(conversations)


def iterate_packed_tokens(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[int]:
    """Concatenate documents as in pretraining: EOS after each text, and BOS before it if the tokenizer adds one."""
    for document in iterate_model_documents(corpus, tokenizer):
        if isinstance(document, Conversation):
            yield from tokenizer.bos_prefix + tokenizer.encode(tokenizer.render_chat(document))
            continue
        is_started = False
        for segment in encode_chunks(tokenizer, document):
            yield from segment if is_started else tokenizer.bos_prefix + segment
            is_started = True
        yield from tokenizer.eos_suffix if is_started else []


def iterate_joined_tokens(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[int]:
    """Join documents with two newlines, as in the transformers perplexity guide."""

    def iterate_chunks() -> Iterator[str]:
        for index, document in enumerate(documents):
            yield "\n\n" if index else ""
            yield from document

    for segment in encode_chunks(tokenizer, iterate_chunks()):
        yield from segment
