"""Encode an encoder-decoder's pairs, with the model's own targets where the data has none."""

from collections.abc import Iterator
from itertools import batched

from mqa_core.data.conversations import Conversation
from mqa_core.modeling.loading import Model
from mqa_core.modeling.responses import Sampling, generate_responses
from mqa_core.modeling.tokenizer import PairTokenizer
from mqa_core.runtime.seeding import create_generator

_MAX_TARGET_TOKENS = 96
# They size a round, so that a short run generates few targets that it does not use.
_TOKENS_PER_ROUND_PAIR, _MIN_ROUND_PAIRS, _MAX_ROUND_PAIRS = 128, 8, 1024


def complete_pairs(
    model: Model, tokenizer: PairTokenizer, pairs: Iterator[Conversation], token_count: int, length: int, seed: int
) -> Iterator[list[int]]:
    """Yield pairs of at most `length` tokens, until their targets have `token_count` tokens or `pairs` ends."""
    # At temperature 1, the expected drift on these targets is the KL.
    sampling = Sampling(create_generator(seed, "targets", model.device), 1.0)
    for block in batched(pairs, min(_MAX_ROUND_PAIRS, _MIN_ROUND_PAIRS + token_count // _TOKENS_PER_ROUND_PAIR)):
        encoded = [tokenizer.encode_pair(pair, length) for pair in block]
        if prompts := [ids for ids, pair in zip(encoded, block, strict=True) if not pair.is_answered]:
            limits = [min(_MAX_TARGET_TOKENS, length - len(prompt)) for prompt in prompts]
            responses = generate_responses(model, tokenizer, prompts, limits, sampling, "The teacher answers")
            for prompt, response in zip(prompts, responses, strict=True):
                prompt += response.ids
        for ids in encoded:
            yield ids
            if (token_count := token_count - len(ids) + tokenizer.count_source_tokens(ids) + 1) <= 0:
                return
