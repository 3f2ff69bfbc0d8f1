"""Sample varied text from a model, for runs without --data."""

import random
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from mqa_core.data.chat_requests import generate_requests
from mqa_core.data.conversations import create_request
from mqa_core.modeling.forward import (
    compute_hidden_states,
    create_preallocated_cache,
    measure_cache_layout,
    use_decoding_kernels,
)
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import Model
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.reporting import create_progress_bar
from mqa_core.runtime.device import get_free_memory, get_total_memory
from mqa_core.runtime.seeding import create_generator

SAMPLED_TEXT_NAME = "text sampled from the teacher"

# Unprompted, a model writes mostly one genre. About half of the samples start with one of these.
_TEXT_PROMPTS = (
    "import ",
    "def ",
    "#include <",
    "/**\n * ",
    "## Installation\n\n",
    "Abstract\n\nWe ",
    "Theorem 1. Let",
    "The algorithm ",
    "Question: ",
    "Early life and career\n\n",
    "History\n\nIn 19",
    "The battle of",
    "The film was",
    "The album was",
    "The species is",
    "From the encyclopedia: ",
    "Chapter 1\n\n",
    '"I ',
    "Last week I",
    "Police said on",
    "The team won",
    "The company announced",
    "Ingredients:\n",
    "Our customers",
)
_REQUEST_COUNT = 600
_CPU_CACHE_BYTES = 9 * 2**28
_EFFICIENT_BATCH_SIZE, _MAX_CPU_BATCH_SIZE, _MAX_GPU_BATCH_SIZE = 64, 256, 1024


def _get_cache_capacity(model: Model) -> int:
    """In tokens."""
    device, budget = model.device, _CPU_CACHE_BYTES
    if device.type == "cuda":
        # The batch size affects the samples, so the free memory decides only when it has to.
        budget = int(min(0.45 * get_total_memory(device), 0.85 * get_free_memory(device)))
    return budget // (sum(measure_cache_layout(model).values_per_token) * model.dtype.itemsize)


def get_efficient_sample_length(model: Model) -> int:
    """Longer samples force a batch that is too small to amortize reading the weights at each step."""
    return _get_cache_capacity(model) // _EFFICIENT_BATCH_SIZE


def get_sample_batch_size(model: Model, length: int) -> int:
    limit = _MAX_GPU_BATCH_SIZE if model.device.type == "cuda" else _MAX_CPU_BATCH_SIZE
    return min(limit, max(1, _get_cache_capacity(model) // length))


def _draw_prompts(tokenizer: Tokenizer, count: int, max_length: int, rng: random.Random) -> list[list[int]]:
    """With a chat template, every second prompt is a request."""
    texts = [prompt.rstrip(" ") for prompt in _TEXT_PROMPTS] + [""] * len(_TEXT_PROMPTS)
    prompts = [tokenizer.document_start + tokenizer.encode(text) for text in rng.sample(texts, len(texts))]
    requests = generate_requests(min(count, _REQUEST_COUNT), rng) if tokenizer.has_chat_template else []
    chats = [tokenizer.encode_builtin_chat(create_request(text), True) for text in requests]
    sources = [
        [prompt[:max_length] for prompt in prompts if prompt],
        [tokenizer.bos_prefix + chat for chat in chats if 0 < len(chat) < max_length],
    ]
    iterators = cycle([cycle(source) for source in sources if source])
    return [next(iterator) for iterator in islice(iterators, count)]


def _complete_batch(
    model: Model, head: LMHead, prompts: Tensor, special_ids: Tensor, generator: torch.Generator, bar: Any
) -> Tensor:
    """Sample the -1 entries of `prompts` [batch, length]. Prompts are fed token by token, so nothing is padded.

    None of `special_ids` follows itself: a model that saw padding in pretraining would then sample nothing else.
    """
    ids = prompts.to(model.device)
    cache = create_preallocated_cache(model, ids.shape[1])
    bar.update(len(ids))
    for position in range(1, ids.shape[1]):
        previous = ids[:, position - 1]
        suppressed_ids = previous.where((previous[:, None] == special_ids).any(1), -1)
        hidden = compute_hidden_states(model, previous[:, None], cache)[:, 0]
        sampled = head.sample_tokens(hidden, generator, suppressed_ids)
        ids[:, position] = torch.where(ids[:, position] < 0, sampled, ids[:, position])
        bar.update(len(ids))
    return ids.cpu()


@torch.no_grad()
def sample_text(
    model: Model,
    tokenizer: Tokenizer,
    count: int,
    length: int,
    seed: int,
    stream_name: str,
    batch_size: int | None = None,
) -> Tensor:
    """Return [count, length] ids. Each `stream_name` gives different text."""
    prompts = _draw_prompts(tokenizer, count, max(1, length * 2 // 3), random.Random(f"{stream_name} prompts:{seed}"))
    ids = torch.full((count, length), -1)
    for row_index, prompt in enumerate(prompts):
        ids[row_index, : len(prompt)] = torch.tensor(prompt)
    batch_size = batch_size or get_sample_batch_size(model, length)
    head = LMHead.from_model(model, tokenizer.vocab_size)
    generator = create_generator(seed, f"{stream_name} sampling", model.device)
    special_ids = torch.tensor(tokenizer.backend.all_special_ids, dtype=torch.long, device=model.device)
    with create_progress_bar("Sampling text", total=count * length, unit="token") as bar, use_decoding_kernels():
        batches = ids.tensor_split(-(-count // batch_size))
        return torch.cat([_complete_batch(model, head, batch, special_ids, generator, bar) for batch in batches])
