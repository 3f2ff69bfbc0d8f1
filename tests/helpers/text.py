"""Synthetic text and a small tokenizer."""

import functools
import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from mqa_core.modeling import tokenizer

VOCAB_SIZE = 320
WORDS = "the a cat dog café river runs sleeps under over green naïve stone and but quickly of bird sings".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def generate_documents(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(20, 60))) + "." for _ in range(count)]


def write_documents(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return path


def write_chats(path, count, with_answers=True):
    rng = random.Random(0)
    roles = ("user", "assistant") if with_answers else ("user",)
    chats = [
        [{"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(2, 8)))} for role in roles]
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    return path


@functools.cache
def build_hf_tokenizer(bos=False, size=VOCAB_SIZE, chat_template=CHAT_TEMPLATE):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(generate_documents(50), trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def build_tokenizer(**settings):
    return tokenizer.Tokenizer(build_hf_tokenizer(**settings), VOCAB_SIZE)
