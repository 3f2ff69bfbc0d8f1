"""Tokenize a conversation, and mark the tokens that the assistant writes."""

import sys
from dataclasses import replace
from typing import NamedTuple

from mqa_core.data.conversations import Conversation
from mqa_core.errors import InputError
from mqa_core.modeling.tokenizer import PairTokenizer, Tokenizer


class EncodedChat(NamedTuple):
    ids: list[int]
    assistant_mask: list[bool]


def _find_turn(tokenizer: Tokenizer, conversation: Conversation, index: int, text: str, offset: int) -> tuple[int, int]:
    """Return the token range in `text` of the assistant's message `index`, with the token that ends the turn."""
    try:
        prompt = tokenizer.render_chat(replace(conversation, messages=conversation.messages[:index]), True)
        answered = tokenizer.render_chat(replace(conversation, messages=conversation.messages[: index + 1])).rstrip()
        if text.startswith(prompt) and text.startswith(answered):
            return len(tokenizer.encode(prompt.rstrip(" "))), len(tokenizer.encode(answered))
    except InputError:  # A template may reject a part of a conversation that it accepts as a whole.
        pass
    # The template renders a turn differently once others follow it, as when it removes earlier reasoning.
    content = conversation.messages[index]["content"].split("</think>")[-1].strip()
    if not content or (start := text.find(content, offset)) < 0:
        return 0, 0
    return len(tokenizer.encode(text[:start].rstrip(" "))), len(tokenizer.encode(text[: start + len(content)])) + 1


def encode_conversation(
    tokenizer: Tokenizer, conversation: Conversation, max_pair_length: int = sys.maxsize
) -> EncodedChat:
    if isinstance(tokenizer, PairTokenizer):
        ids = tokenizer.encode_pair(conversation, max_pair_length)
        start_index = tokenizer.count_source_tokens(ids)
        return EncodedChat(ids, [index > start_index for index in range(len(ids))])
    text, offset = tokenizer.render_chat(conversation), 0
    ids = tokenizer.encode(text)
    mask = [False] * len(ids)
    for index, message in enumerate(conversation.messages):
        if message["role"] == "assistant":
            start, stop = _find_turn(tokenizer, conversation, index, text, offset)
            mask[start:stop] = [True] * len(mask[start:stop])
        if (position := text.find(content := message["content"].strip(), offset)) >= 0:
            offset = position + len(content)
    return EncodedChat(tokenizer.bos_prefix + ids, [False] * len(tokenizer.bos_prefix) + mask)


def encode_prompt(tokenizer: Tokenizer, conversation: Conversation, max_pair_length: int = sys.maxsize) -> list[int]:
    """Return the ids after which the assistant's next message starts."""
    if isinstance(tokenizer, PairTokenizer):
        return tokenizer.encode_pair(conversation, max_pair_length)
    return tokenizer.bos_prefix + tokenizer.encode(tokenizer.render_chat(conversation, add_generation_prompt=True))
