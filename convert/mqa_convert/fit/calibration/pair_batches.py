"""The calibration set of an encoder-decoder. Every token count is one of target tokens."""

import random
from itertools import groupby, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mqa_convert.fit.calibration.budget import split_token_budget
from mqa_convert.fit.calibration.dataset import Batch, CalibrationSet
from mqa_convert.fit.config import FitConfig
from mqa_core.data.builtin_corpus import create_builtin_corpus
from mqa_core.data.mixture import CorpusMixture
from mqa_core.data.retrieval import RetrievalWindowBuilder, build_validation_windows
from mqa_core.data.tokenization import iterate_pairs
from mqa_core.data.windows import count_held_out_tokens
from mqa_core.modeling.loading import Model
from mqa_core.modeling.pair_completion import complete_pairs
from mqa_core.modeling.tokenizer import PAIR_TOKENS, PairTokenizer
from mqa_core.reporting import logger

_PADDING = -1  # It also separates the pairs of a stream.
_MAX_LENGTH_RATIO = 1.2  # Within a batch, whose targets are cut to the shortest.
_MAX_SOURCE_RATIO = 16  # Of a batch's source tokens to its target tokens.
_SHORT_BATCH_PAIRS = 32

Pair = tuple[list[int], list[int], list[bool] | None]  # The source, the decoder's input and its target mask.


def build_pair_stream(
    model: Model,
    tokenizer: PairTokenizer,
    mixture: CorpusMixture | None,
    token_count: int,
    config: FitConfig,
    seed: int,
) -> Tensor:
    """Return [tokens]: the shuffled pairs of `mixture`, and then built-in ones, which keep the model's other tasks."""
    budget = split_token_budget(token_count, 0, config)
    required_count = budget.corpus + budget.extra_corpus + count_held_out_tokens(token_count)
    data_count = required_count * (1 - config.calibration.max_bundled_fraction)
    pairs: list[list[int]] = []

    def count_target_tokens() -> int:
        return sum(len(ids) - tokenizer.count_source_tokens(ids) - 1 for ids in pairs)

    if mixture:
        for corpus, fraction in zip(mixture.corpora, mixture.fractions, strict=True):
            documents = iterate_pairs(corpus, tokenizer)
            pairs += complete_pairs(model, tokenizer, documents, int(fraction * data_count), PAIR_TOKENS, seed)
        if (count := count_target_tokens()) < 0.9 * data_count:
            logger.warning(f"{mixture.name} has only {count:,} of {data_count:,.0f} target tokens. Give more --data.")
        random.Random(f"pairs:{seed}").shuffle(pairs)
    documents = iterate_pairs(create_builtin_corpus(tokenizer, seed), tokenizer)
    pairs += complete_pairs(model, tokenizer, documents, required_count - count_target_tokens(), PAIR_TOKENS, seed)
    return torch.tensor([token for ids in pairs for token in (*ids, _PADDING)])


def _split_pair(tokenizer: PairTokenizer, ids: list[int], target_mask: list[bool] | None = None) -> Pair:
    count = tokenizer.count_source_tokens(ids)
    return ids[:count], ids[count:], target_mask and target_mask[count:]


def _take_pairs(pairs: list[Pair], token_count: int) -> list[Pair]:
    """Remove the first pairs that have `token_count` tokens, and return them."""
    index = 0
    while index < len(pairs) and token_count > 0:
        token_count, index = token_count - len(pairs[index][1]) + 1, index + 1
    taken, pairs[:index] = pairs[:index], []
    return taken


def _create_batch(pairs: list[Pair], max_length: int = PAIR_TOKENS) -> Batch:
    sources, targets, masks = zip(*pairs, strict=True)
    length = min(max_length, *map(len, targets))
    return Batch(
        torch.tensor([ids[:length] for ids in targets]),
        target_mask=masks[0] and torch.tensor([[*mask[: length - 1], False] for mask in masks]),
        source_ids=pad_sequence(list(map(torch.tensor, sources)), True, _PADDING),
    )


def _group_pairs(pairs: list[Pair], batch_tokens: int, rng: random.Random) -> list[Batch]:
    """The stages have no mask for padding, so each batch has targets of about one length."""
    groups: list[list[Pair]] = []
    for pair in sorted(pairs, key=lambda pair: len(pair[1])):
        group = groups[-1] if groups else []
        source_count, target_count = sum(len(item[0]) for item in group), sum(len(item[1]) for item in group)
        is_full = target_count >= batch_tokens or source_count >= _MAX_SOURCE_RATIO * batch_tokens
        if not group or is_full or len(pair[1]) > _MAX_LENGTH_RATIO * len(group[0][1]):
            groups.append([])
        groups[-1].append(pair)
    rng.shuffle(groups)
    return list(map(_create_batch, groups))


def build_pair_calibration_set(
    stream: Tensor, token_count: int, tokenizer: PairTokenizer, config: FitConfig, seed: int
) -> CalibrationSet:
    """`stream` is from `build_pair_stream`. Its start, which is the user's data if there is any, is held out."""
    rng, multiplier = random.Random(f"pair batches:{seed}"), config.calibration.get_batch_multiplier(token_count)
    batch_tokens, budget = multiplier * config.calibration.batch_tokens, split_token_budget(token_count, 0, config)
    parts = groupby(stream.tolist(), lambda token: token != _PADDING)
    pairs = [_split_pair(tokenizer, list(ids)) for is_pair, ids in parts if is_pair]
    held_out = _take_pairs(pairs, held_out_count := count_held_out_tokens(token_count))
    rng.shuffle(pairs)
    train_filler, held_out_filler = ([token for pair in part for token in pair[0]] for part in (pairs, held_out))
    short, short_validation = (
        [_create_batch(rng.sample(part, min(len(part), _SHORT_BATCH_PAIRS)), length) for length in (1, 2)]
        for part in (pairs, held_out)
    )

    builder = RetrievalWindowBuilder(tokenizer, tokenizer.remove_special_tokens(train_filler), rng)
    windows = (builder.build_window(PAIR_TOKENS) for _ in range(token_count))
    window_count = 4 * budget.retrieval // PAIR_TOKENS  # A quarter of a window is its target.

    def build_batches(text: list[Pair]) -> list[Batch]:
        retrieval = [_split_pair(tokenizer, item.ids, item.target_mask) for item in islice(windows, window_count)]
        return _group_pairs(text, batch_tokens, rng) + _group_pairs(retrieval, batch_tokens, rng)

    text = build_batches(_take_pairs(pairs, budget.corpus))
    retrieval_count = config.retrieval.validation_token_ratio * held_out_count
    retrieval_validation = [
        _create_batch([_split_pair(tokenizer, window.ids, window.target_mask)])
        for window in build_validation_windows(tokenizer, held_out_filler, retrieval_count, PAIR_TOKENS, seed)
    ]
    validation = _group_pairs(held_out, config.calibration.batch_tokens, rng)
    return CalibrationSet(
        text,
        validation,
        short,
        short_validation,
        short_validation,
        retrieval_validation,
        build_batches(pairs),
        multiplier,
    )
