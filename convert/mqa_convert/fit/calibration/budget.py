"""How --tokens is divided among the kinds of calibration text."""

from typing import NamedTuple

from mqa_convert.fit.config import FitConfig


class TokenBudget(NamedTuple):
    bundled: int
    retrieval: int
    corpus: int
    extra_corpus: int  # For end-to-end tuning, in addition to --tokens.


def count_retrieval_tokens(token_count: int, config: FitConfig) -> int:
    batch_tokens = config.calibration.batch_tokens
    return round(token_count * config.retrieval.fraction / batch_tokens) * batch_tokens


def split_token_budget(token_count: int, available_bundled_count: int, config: FitConfig) -> TokenBudget:
    window_tokens, retrieval = config.calibration.window_tokens, count_retrieval_tokens(token_count, config)
    bundled = min(available_bundled_count, int((token_count - retrieval) * config.calibration.max_bundled_fraction))
    bundled = bundled // window_tokens * window_tokens
    extra_corpus = int((token_count - retrieval) * config.end_to_end.extra_token_ratio)
    return TokenBudget(bundled, retrieval, token_count - retrieval - bundled, extra_corpus)
