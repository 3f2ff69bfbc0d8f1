import itertools
import random

import pytest
import torch

from helpers.text import build_tokenizer, generate_documents
from mqa_core.data.retrieval import RetrievalWindowBuilder
from mqa_core.data.retrieval_facts import TRAINING_TEMPLATES, VALIDATION_TEMPLATES
from mqa_core.data.windows import split_windows
from mqa_core.scores import RetrievalScore, compute_retrieval_kl_limit
from mqa_core.training.token_metrics import TokenMetrics, score_retrieval


@pytest.mark.parametrize("seed", range(20))
def test_every_answer_occurs_earlier_in_its_window(seed):
    rng, tokenizer = random.Random(seed), build_tokenizer(bos=bool(seed % 2))
    length, filler = rng.choice([3, 17, 128, 1024]), tokenizer.encode(" ".join(generate_documents(3)))
    ids, answer_mask = RetrievalWindowBuilder(tokenizer, filler, rng).build_window(length)
    assert len(ids) == len(answer_mask) == length and ids[: len(tokenizer.bos_prefix)] == tokenizer.bos_prefix
    assert any(answer_mask) or length < 128
    for is_answer, span in itertools.groupby(range(length), answer_mask.__getitem__):
        start, *_ = indices = list(span)
        assert not is_answer or [ids[index] for index in indices] in split_windows(ids[:start], len(indices), stride=1)


def test_validation_uses_no_training_template():
    assert not set(itertools.chain(*TRAINING_TEMPLATES)) & set(itertools.chain(*VALIDATION_TEMPLATES))


def test_answer_is_correct_only_if_all_its_tokens_are():
    target_mask = torch.tensor([[0, 1, 1, 0, 1], [1, 0, 1, 1, 0]], dtype=torch.bool)
    ones, student_correct = torch.ones(6), torch.tensor([1, 0, 1, 0, 1, 1])
    score = score_retrieval(TokenMetrics(ones, 2 * ones, 4 * ones, ones, ones, student_correct), target_mask)
    assert score == RetrievalScore(5, 4, 1.0, 0.5, 1.5, 3.0, 6.0, 1.0)
    assert score_retrieval(TokenMetrics(*torch.zeros(6, 0)), torch.zeros_like(target_mask)) is None


def test_retrieval_limit_tolerates_one_outlier_but_not_a_general_increase():
    def score_kl(kl):
        ones, target_mask = torch.ones(len(kl)), torch.ones(len(kl), 1, dtype=torch.bool)
        return score_retrieval(TokenMetrics(ones, ones, kl, ones, ones, ones), target_mask)

    kl = torch.rand(50, generator=torch.manual_seed(0))
    before, outlier, worse = score_kl(kl), score_kl(kl.index_fill(0, torch.tensor(0), 5)), score_kl(1.2 * kl)
    assert outlier.kl < compute_retrieval_kl_limit(before, outlier)
    assert worse.kl > compute_retrieval_kl_limit(before, worse)
