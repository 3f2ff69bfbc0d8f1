import random
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from helpers.models import have_same_weights, load_model
from helpers.text import VOCAB_SIZE, build_tokenizer, write_chats
from mqa_convert import convert
from mqa_core import InputError
from mqa_core.data.conversations import create_request
from mqa_core.data.corpus import resolve_corpus
from mqa_core.modeling.responses import Response
from mqa_distill import distill, train_step
from mqa_distill.loaders import responder
from mqa_distill.loaders.base import DataLoaderState
from mqa_distill.loaders.chat import ChatLoader
from mqa_distill.loaders.packing import TrainingSequence, build_packed_batch, pack_sequences
from mqa_distill.options import DistillOptions
from mqa_distill.retrieval_mixing import RetrievalMixer


@pytest.fixture
def options(teacher, student):
    return {"teacher": teacher, "student": student, "steps": 8, "seq_len": 64, "batch_size": 4, "dtype": "float32"}


def generate_sequences(count, max_length, seed):
    rng = random.Random(seed)
    lengths = [rng.randint(2, max_length) for _ in range(count)]
    return [
        TrainingSequence(
            rng.choices(range(2, VOCAB_SIZE), k=n), [rng.random() < 0.5 for _ in range(n)], [n - 1] * (n % 2)
        )
        for n in lengths
    ]


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_every_sequence_whole_and_wastes_little(seed):
    sequences = generate_sequences(64, 100, seed)
    windows = pack_sequences(sequences, 129)
    sizes = [sum(len(sequence.ids) for sequence in window) for window in windows]
    assert sorted(sequence for window in windows for sequence in window) == sorted(sequences)
    assert max(sizes) <= 129 and sum(sizes) > 0.85 * 129 * len(windows)


def test_the_packed_loss_is_the_weighted_loss_of_each_conversation_alone(teacher, student):
    sequences, models = generate_sequences(6, 20, 0), (load_model(teacher), load_model(student).requires_grad_())
    batch, total = build_packed_batch(pack_sequences(sequences, 41), 41, prompt_weight=0.25), 0
    for ids, mask, loop_indices in sequences:
        expected, actual = (model(torch.tensor([ids[:-1]])).logits[0].detach() for model in models)
        for index in loop_indices:
            expected[index - 1, ids[index]] -= 4
        expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
        total += float((expected.exp() * (expected - actual)).sum(-1) @ torch.where(torch.tensor(mask[1:]), 1, 0.25))
    settings = DistillOptions(teacher=teacher, steps=1, batch_size=len(batch.windows), seq_len=40)
    loss, _ = train_step.TrainStep(Accelerator(device_placement=False), *models, settings).run(batch, 0.0)
    assert len(batch.windows) < 6 and loss * int((batch.windows[:, 1:] >= 0).sum()) == pytest.approx(total, rel=1e-4)


def test_an_epoch_has_each_conversation_once_and_none_that_is_held_out(teacher):
    tokenizer, model, corpus = build_tokenizer(), load_model(teacher), resolve_corpus(write_chats(Path("a.jsonl"), 150))
    loader = ChatLoader(corpus, tokenizer, 100, seed=0)
    loader.attach_models(responder.Responder(Accelerator(), model, model, tokenizer, 0, True), 0.1, 0.0)
    loader.load_state(DataLoaderState())
    windows = list(loader.validation_batch.windows)
    while loader.prepare_batch(1) or not loader.state.epoch:
        windows += loader.get_next_batch(1).windows
    texts = [tokenizer.decode(window[window >= 0].tolist()) for window in windows]
    seen = ["user:" + part for text in texts for part in text.split("user:")[1:]]
    assert sorted(seen) == sorted(map(tokenizer.render_chat, corpus.iterate_documents()))


@pytest.mark.parametrize(
    ("with_answers", "fraction", "expected"), [(True, 0, set()), (False, 0, {6}), (True, 0.5, {2})]
)
def test_the_teacher_answers_prompts_and_the_student_its_fraction(
    options, monkeypatch, with_answers, fraction, expected
):
    kv_heads, generate = set(), responder.generate_responses

    def record_model(model, *args):
        kv_heads.add(model.config.num_key_value_heads)
        return generate(model, *args)

    monkeypatch.setattr(responder, "generate_responses", record_model)
    result = distill(data=write_chats(Path("a.jsonl"), 100, with_answers), on_policy_fraction=fraction, **options)
    assert kv_heads == expected and result.kl_after < result.kl_before


def test_a_mixed_on_policy_run_keeps_its_weights_resumes_exactly_and_repeats_from_its_recipe(
    options, text, monkeypatch
):
    options |= {
        "data": [text, write_chats(Path("a.jsonl"), 40, False)],
        "data_weight": [1, 3],
        "on_policy_fraction": 0.5,
    }
    is_chat, mix = [], RetrievalMixer.mix_windows

    def record_batch(mixer, batch, index):
        is_chat.extend((batch.token_weights < 1).any(1).tolist())
        return mix(mixer, batch, index)

    with monkeypatch.context() as patch:
        patch.setattr(RetrievalMixer, "mix_windows", record_batch)
        assert distill(output="expected", **options).best_step and (len(is_chat), sum(is_chat)) == (32, 24)
        patch.setattr(
            RetrievalMixer, "mix_windows", lambda mixer, batch, index: mix(mixer, batch, index) if index < 12 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            distill(output="resumed", **options)
    distill(output="resumed", resume=True, **options)
    inputs = {name: options[name] for name in ("teacher", "student", "data")}
    distill(recipe="expected/mqa_recipe.yaml", output="repeated", **inputs, data_weight=[1, 3])
    assert have_same_weights("expected", "resumed") and have_same_weights("expected", "repeated")


def test_a_fit_mixes_corpora_and_its_recipe_finds_them(teacher, text):
    Path("text.jsonl").write_text(text.read_text())
    data = ["text.jsonl", write_chats(Path("a.jsonl"), 100)]
    result = convert(model=teacher, kv_heads=2, tokens=1024, data=data, data_weight=[3, 1], output="first")
    assert "--data text.jsonl --data a.jsonl --data-weight 3.0 --data-weight 1.0" in result.next_command
    assert have_same_weights("first", convert(recipe="first/mqa_recipe.yaml", model=teacher).output)


def test_options_that_do_not_fit_the_data_are_refused(options, text):
    with pytest.raises(InputError, match="--on-policy-fraction needs conversations"):
        distill(data=text, on_policy_fraction=0.5, **options)
    with pytest.raises(InputError, match="--next-token-share"):
        distill(data=write_chats(Path("a.jsonl"), 9), on_policy_fraction=0.5, next_token_share=0.5, **options)
    with pytest.raises(InputError, match="one --data-weight for each --data"):
        distill(data=text, data_weight=[1, 2], **options)


def test_only_the_repeated_tokens_of_a_students_loop_are_penalized(teacher, student, monkeypatch):
    loop, varied = [5, 6, 7, 8, 9] * 8, [*range(10, 50), 10, 11, 12, 13]
    responses = [Response(loop, True), Response(varied, True), Response(varied, False)]
    monkeypatch.setattr(responder, "generate_responses", lambda *_: responses)
    source = responder.Responder(Accelerator(), load_model(teacher), load_model(student), build_tokenizer(), 0, True)
    *by_teacher, looping, other, unfinished = source.encode_conversations([create_request("a cat")] * 6, 3, 100, "test")
    assert looping.loop_indices == list(range(len(looping.ids) - 32, len(looping.ids)))
    assert unfinished.loop_indices == [len(unfinished.ids) - 1]
    assert not any(sequence.loop_indices for sequence in (*by_teacher, other))
