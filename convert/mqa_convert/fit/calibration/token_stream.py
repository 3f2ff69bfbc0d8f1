"""The token stream that calibration windows are drawn from: the user's text, or the teacher's samples."""

import math
import time
from itertools import islice
from operator import itemgetter

import torch
from torch import Tensor

from mqa_convert.fit.calibration.budget import split_token_budget
from mqa_convert.fit.calibration.bundled_text import encode_bundled_text
from mqa_convert.fit.calibration.pair_batches import build_pair_stream
from mqa_convert.fit.config import CalibrationConfig, FitConfig
from mqa_convert.fit.execution.layer_loader import LayerLoader
from mqa_convert.fit.resume import FitState
from mqa_core.data.generation import get_efficient_sample_length, sample_text
from mqa_core.data.mixture import CorpusMixture
from mqa_core.data.tokenization import inspect_conversations, iterate_packed_tokens
from mqa_core.data.windows import HELD_OUT_DIVISOR, MAX_HELD_OUT_TOKENS, count_held_out_tokens
from mqa_core.errors import InputError
from mqa_core.modeling.loading import get_context_length, load_model
from mqa_core.modeling.tokenizer import PairTokenizer, Tokenizer
from mqa_core.reporting import logger
from mqa_core.runtime.device import explain_out_of_memory


def count_required_tokens(token_count: int, tokenizer: Tokenizer, config: FitConfig) -> int:
    """Return the stream length that a --tokens of `token_count` needs, with the held-out tokens."""
    budget = split_token_budget(token_count, len(encode_bundled_text(tokenizer)), config)
    count = budget.corpus + budget.extra_corpus
    return count + count_held_out_tokens(count * HELD_OUT_DIVISOR // (HELD_OUT_DIVISOR - 1))


def check_corpus(mixture: CorpusMixture, tokenizer: Tokenizer, config: CalibrationConfig) -> None:
    """Read the start of each corpus, so that unusable data fails before any weights are downloaded."""
    minimum, count = 2 * config.batch_tokens, 0
    for corpus in mixture.corpora:
        inspect_conversations(corpus, tokenizer)
        count += len(list(islice(iterate_packed_tokens(corpus, tokenizer), minimum)))
    if count < minimum:
        raise InputError(f"The data {mixture.name} is too short: {count:,} tokens, where fit needs {minimum:,}.")


def interleave_streams(streams: list[Tensor], fractions: list[float], required_count: int, chunk_tokens: int) -> Tensor:
    """Return as many tokens as the `fractions` allow, or `required_count` if a short stream allows fewer."""
    pairs = list(zip(streams, fractions, strict=True))
    total = max(1.0, min(len(stream) / fraction for stream, fraction in pairs))
    while sum(min(len(stream), int(total * fraction)) for stream, fraction in pairs) < min(
        required_count, sum(map(len, streams))
    ):
        total *= 1.05
    parts = [stream[: math.ceil(total * fraction)].split(chunk_tokens) for stream, fraction in pairs]
    chunks = [(index / len(part), chunk) for part in parts for index, chunk in enumerate(part)]
    return torch.cat([chunk for _, chunk in sorted(chunks, key=itemgetter(0))])


def read_token_stream(
    mixture: CorpusMixture, tokenizer: Tokenizer, token_count: int, required_count: int, config: CalibrationConfig
) -> Tensor:
    limit = config.oversampling * (token_count + count_held_out_tokens(token_count))
    limit = max(limit, HELD_OUT_DIVISOR * MAX_HELD_OUT_TOKENS)
    streams = [
        torch.tensor(list(islice(iterate_packed_tokens(corpus, tokenizer), limit)), dtype=torch.long)
        for corpus in mixture.corpora
    ]
    stream = interleave_streams(streams, mixture.fractions, required_count, config.batch_tokens)
    for corpus, part, fraction in zip(mixture.corpora, streams, mixture.fractions, strict=True):
        if len(part) < 0.9 * fraction * len(stream):
            logger.warning(
                f"{corpus.name} has only {len(part):,} tokens, which is less than its --data-weight asks for."
            )
    if len(stream) < required_count:
        logger.warning(
            f"{mixture.name} has only {len(stream):,} of {required_count:,} tokens. Give more --data to reduce drift."
        )
    return stream


def sample_token_stream(
    loader: LayerLoader,
    tokenizer: Tokenizer,
    mixture: CorpusMixture | None,
    token_count: int,
    seed: int,
    state: FitState,
    config: FitConfig,
) -> tuple[Tensor, float]:
    """Return the [tokens] and the seconds that sampling took. Only an encoder-decoder samples with a `mixture`."""

    def sample_tokens() -> Tensor:
        model = load_model(loader.checkpoint.source, loader.device, loader.dtype)
        if isinstance(tokenizer, PairTokenizer):
            return build_pair_stream(model, tokenizer, mixture, token_count, config, seed)
        required_count = count_required_tokens(token_count, tokenizer, config)
        # Not one window long, so that most windows start in the middle of a text.
        window_tokens = config.calibration.window_tokens
        length = min(window_tokens * 3 // 2, max(window_tokens * 3 // 4, get_efficient_sample_length(model)))
        length = min(length, get_context_length(model.config))
        return sample_text(model, tokenizer, math.ceil(required_count / length), length, seed, "calibration").flatten()

    start_time = time.perf_counter()
    advice = "" if tokenizer.is_encoder_decoder else " With --data, one layer is enough."
    with explain_out_of_memory(f"Sampling text loads the whole model.{advice}"):
        return state.load_or_sample_tokens(sample_tokens), time.perf_counter() - start_time
