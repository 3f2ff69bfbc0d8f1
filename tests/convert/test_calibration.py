import pytest
import torch

from helpers.text import VOCAB_SIZE, build_tokenizer
from mqa_convert.fit.calibration.builder import build_calibration_set
from mqa_convert.fit.calibration.bundled_text import encode_bundled_text
from mqa_convert.fit.config import FitConfig, override_config
from mqa_convert.fit.sinks.probes import build_sink_probes


def build_set(stream, token_count, overrides=None, tokenizer=None):
    config = override_config(FitConfig(), overrides or {})
    return build_calibration_set(stream, token_count, tokenizer or build_tokenizer(), 512, config, seed=0)


def list_windows(batches):
    return [window for batch in batches for window in batch.ids.tolist()]


@pytest.mark.parametrize(("supplied", "corpus_tokens", "bundled_tokens"), [(10**5, 6144, 2048), (3584, 3072, 1024)])
def test_bundled_text_is_a_quarter_of_training_and_absent_from_validation(supplied, corpus_tokens, bundled_tokens):
    calibration = build_set(
        torch.zeros(supplied, dtype=torch.long),
        8192,
        {"calibration.substitution_probability": 0, "retrieval.fraction": 0},
    )
    sizes = [0, 0]
    for window in list_windows(calibration.text):
        sizes[any(window)] += len(window)
    assert sizes == [corpus_tokens, bundled_tokens]
    assert not any(batch.ids.any() for batch in calibration.validation)


def test_bundled_text_includes_dialogue_only_with_a_chat_template():
    chat, plain = build_tokenizer(bos=True), build_tokenizer(bos=True, chat_template=None)
    assert "<s>user: List four musical instruments.</s>assistant: 1." in chat.decode(encode_bundled_text(chat))
    assert "assistant:" not in plain.decode(encode_bundled_text(plain))


def test_frequent_tokens_are_probed_alone_and_after_bos():
    stream = torch.cat([torch.arange(1, 201).repeat(30), torch.arange(201, 5000)])
    stream = stream[torch.randperm(len(stream), generator=torch.manual_seed(0))]
    windows = list_windows(
        build_sink_probes(stream, stream, 4096, build_tokenizer(), FitConfig(), torch.manual_seed(0)).training
    )
    assert all([token] in windows and [0, token] in windows for token in range(1, 201))
    with_context = {window[1] for window in windows if len(window) > 2 and window[0] == 0}
    assert len(with_context & set(range(1, 201))) >= 64


def test_probes_cover_delimiters_and_every_position_of_bos():
    tokenizer, stream = build_tokenizer(), torch.randint(2, 100, (8192,), generator=torch.manual_seed(0))
    short = build_set(stream, 4096).short
    delimiters = set(map(tokenizer.decode, short[-1].ids.tolist()))
    assert {".", "\n", " "} <= delimiters and "a" not in delimiters
    windows = list_windows(short)
    assert len({window[1] for window in windows if len(window) > 1 and window[0] == 0}) > 90
    assert any(0 in window[2:] for window in windows)


def test_retrieval_is_part_of_the_budget_and_extra_text_is_new():
    stream = torch.randint(2, VOCAB_SIZE, (40000,), generator=torch.manual_seed(0))
    calibration = build_set(stream, 8192, {"calibration.substitution_probability": 0})
    for batches in (calibration.text, calibration.extra_text):
        assert sum(batch.token_count for batch in batches) == 8192
        assert sum(batch.token_count for batch in batches if batch.target_mask is not None) == 1536
    assert not {*map(tuple, list_windows(calibration.text))} & {*map(tuple, list_windows(calibration.extra_text))}


def test_no_document_separator_lies_between_a_fact_and_its_repetition():
    tokenizer, stream = build_tokenizer(), torch.randint(2, 200, (20000,), generator=torch.manual_seed(0))
    stream[::20] = (separator := tokenizer.eos_suffix[0])
    calibration = build_set(stream, 8192, tokenizer=tokenizer)
    batches = [batch for batch in calibration.text + calibration.extra_text if batch.target_mask is not None]
    assert batches and not any((batch.ids[:, 1:] == separator).any() for batch in batches)
