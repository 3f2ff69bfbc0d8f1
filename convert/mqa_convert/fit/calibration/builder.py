"""Build the calibration set from a token stream and the bundled text."""

import random

import torch
from torch import Tensor

from mqa_convert.fit.calibration.budget import count_retrieval_tokens, split_token_budget
from mqa_convert.fit.calibration.bundled_text import encode_bundled_text
from mqa_convert.fit.calibration.dataset import CalibrationSet
from mqa_convert.fit.calibration.retrieval_batches import build_retrieval_batches, create_retrieval_batch
from mqa_convert.fit.calibration.text_batches import TextBatchBuilder
from mqa_convert.fit.config import FitConfig
from mqa_convert.fit.sinks.probes import build_sink_probes
from mqa_core.data.retrieval import RetrievalWindowBuilder, build_validation_windows
from mqa_core.data.windows import count_held_out_tokens
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.runtime.seeding import create_generator


def build_calibration_set(
    stream: Tensor,
    token_count: int,
    tokenizer: Tokenizer,
    context_length: int,
    fit_config: FitConfig,
    seed: int,
) -> CalibrationSet:
    """Draw up to `token_count` tokens from `stream` [tokens] and the bundled text.

    Validation uses the start of the stream, so that it shares at most one document with training.
    """
    config, bundled_tokens = fit_config.calibration, encode_bundled_text(tokenizer)
    generator = create_generator(seed, "windows")
    validation_tokens, train_tokens = stream.tensor_split([count_held_out_tokens(len(stream))])
    token_count = min(token_count, int(len(train_tokens) / (1 - config.max_bundled_fraction)))
    budget, held_out_count = (
        split_token_budget(token_count, len(bundled_tokens), fit_config),
        count_held_out_tokens(token_count),
    )

    multiplier = config.get_batch_multiplier(token_count)
    builder = TextBatchBuilder(tokenizer, context_length, config, generator)
    (validation_windows,) = builder.draw_windows(validation_tokens, config.batch_tokens, held_out_count)
    (bundled_windows,) = builder.draw_windows(bundled_tokens, config.window_tokens, budget.bundled)
    windows, extra_windows = builder.draw_windows(
        train_tokens, config.window_tokens, budget.corpus, budget.extra_corpus
    )
    text = builder.build_augmented_batches(bundled_windows + windows, multiplier)
    probe_tokens = torch.cat([train_tokens, bundled_tokens])
    probes = build_sink_probes(
        probe_tokens, validation_tokens, token_count // multiplier, tokenizer, fit_config, generator
    )
    extra_text = builder.build_augmented_batches(extra_windows, multiplier)

    # Models retrieve poorly across a document separator, and sampled text has one every few hundred tokens.
    filler = tokenizer.remove_special_tokens(train_tokens.tolist())
    retrieval_builder = RetrievalWindowBuilder(tokenizer, filler, random.Random(f"retrieval:{seed}"))
    extra_count = int(sum(map(len, extra_windows)) / (1 - fit_config.retrieval.fraction))
    for batches, count in ((text, budget.retrieval), (extra_text, count_retrieval_tokens(extra_count, fit_config))):
        batches += build_retrieval_batches(retrieval_builder, count, context_length, fit_config, multiplier)
    retrieval_count = fit_config.retrieval.validation_token_ratio * held_out_count
    retrieval_windows = build_validation_windows(
        tokenizer, validation_tokens.tolist(), retrieval_count, context_length, seed
    )

    validation = builder.split_batches(torch.tensor(validation_windows))
    retrieval_validation = [create_retrieval_batch([window]) for window in retrieval_windows]
    return CalibrationSet(text, validation, *probes, retrieval_validation, extra_text, multiplier)
