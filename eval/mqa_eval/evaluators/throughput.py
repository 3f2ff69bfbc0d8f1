"""Time prefill and decoding with the modules of stock transformers."""

import gc
import statistics
from collections.abc import Callable
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from mqa_core.errors import InputError, summarize_error
from mqa_core.modeling.cpu_attention import get_attention_backend
from mqa_core.modeling.forward import (
    can_rewind_cache,
    compute_hidden_states,
    create_cache,
    create_preallocated_cache,
    draw_random_prompts,
    rewind_cache,
    use_decoding_kernels,
)
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import Model, get_context_length
from mqa_core.reporting import create_progress_bar, suppress_library_warnings
from mqa_core.runtime.compilation import capture_cuda_graph
from mqa_core.runtime.device import get_total_memory
from mqa_core.runtime.seeding import create_generator
from mqa_core.runtime.timing import measure_seconds
from mqa_eval.evaluators.base import LoadedModel
from mqa_eval.options import EvalOptions
from mqa_eval.results import Rate, Speed, Timing

_REPEAT_COUNT = 3
_DECODE_STEPS = 6
# A prefill of this duration needs no warmup, and varies too little to be worth repeating.
_LONG_PREFILL_SECONDS = 3


def _compute_largest_batch(loaded: LoadedModel, context: int, memory_bytes: int) -> int:
    """Return how many caches fit beside the weights. Activations and engine overhead are not counted."""
    cache_bytes = loaded.cache_layout.compute_bytes(context, loaded.info.cache_dtype)
    return max(0, (memory_bytes - loaded.info.weight_bytes) // cache_bytes)


class _TimedGeneration:
    """One model continuing `ids` [batch, context]. Rates are tokens/s."""

    def __init__(self, model: Model, ids: Tensor, cache_type: str) -> None:
        self._model, self._head, self._cache_type = model, LMHead.from_model(model), cache_type
        self._context = ids.shape[1]
        self._step_count = min(_DECODE_STEPS, self._context // (2 * (1 + _REPEAT_COUNT)))
        self.prompt = ids[:, : -self._step_count * (1 + _REPEAT_COUNT)]

    def _run_steps(self, ids: Tensor, step_count: int) -> None:
        for _ in range(step_count):
            ids = self._head.compute_logits(compute_hidden_states(self._model, ids, self._cache)[:, -1:]).argmax(-1)

    def _create_cache(self) -> Any:
        if self._cache_type == "preallocated":
            return create_preallocated_cache(self._model, self._context)
        is_dynamic = self._cache_type == "dynamic"
        return create_cache(
            self._model, DynamicCache if is_dynamic else partial(StaticCache, max_cache_len=self._context)
        )

    def time_prefill(self) -> float:
        self._cache = None  # Freed first, since two caches may not fit.
        self._cache = self._create_cache()
        return self.prompt.numel() / measure_seconds(lambda: self._run_steps(self.prompt, 1), self.prompt.device)

    @cached_property
    def _decode(self) -> Callable[[], object]:
        """An engine replays its decoding steps as CUDA graphs, so Python's launch time must not be measured."""
        run_steps = partial(self._run_steps, self.prompt[:, -1:], self._step_count)
        if not can_rewind_cache(self._cache):
            return run_steps

        def repeat_steps() -> None:
            rewind_cache(self._cache, self.prompt.shape[1])
            run_steps()

        return capture_cuda_graph(repeat_steps, self.prompt.device)

    def time_decoding(self) -> float:
        with use_decoding_kernels():
            return len(self.prompt) * self._step_count / measure_seconds(self._decode, self.prompt.device)


def summarize_rates(rounds: list[list[float]]) -> list[Rate]:
    """`rounds` has one rate for each model in each round."""
    return [Rate(statistics.median(rates), min(rates), max(rates)) for rates in zip(*rounds, strict=True)]


@torch.no_grad()
def _time_interleaved(generations: list[_TimedGeneration]) -> tuple[list[Rate], list[Rate]]:
    """Return prefill and decoding rates. The models alternate, so that a slowdown affects both. Round 0 warms up."""
    prefills = [[generation.time_prefill() for generation in generations]]
    if generations[0].prompt.numel() / max(prefills[0]) < _LONG_PREFILL_SECONDS:
        prefills = [[generation.time_prefill() for generation in generations] for _ in range(_REPEAT_COUNT)]
    decodes = [[generation.time_decoding() for generation in generations] for _ in range(1 + _REPEAT_COUNT)][1:]
    return summarize_rates(prefills), summarize_rates(decodes)


def _set_attention_backend(model: Model, name: str, backend: str) -> None:
    try:
        with suppress_library_warnings():
            model.set_attn_implementation(backend)
        if get_attention_backend(model) != backend:
            raise ValueError(f"its class cannot switch from {get_attention_backend(model)}")
    except (ImportError, ValueError) as error:
        raise InputError(f"--attention {backend} is not available for {name}: {summarize_error(error)}") from None


class ThroughputEvaluator:
    def __init__(self, meta_models: dict[str, Model], device: torch.device, options: EvalOptions) -> None:
        """`meta_models` are the teacher and the students without weights, by name."""
        self._options, self._backends = options, {}
        self._cache_type = options.cache or ("preallocated" if device.type == "cuda" else "dynamic")
        if options.attention == "flash_attention_2" and device.type == "cpu":
            raise InputError("--attention flash_attention_2 is not available on a CPU.")
        for name, model in meta_models.items():
            self._backends[name] = options.attention or get_attention_backend(model)
            _set_attention_backend(model, name, self._backends[name])
        self.speeds: list[Speed] = []

    def prepare(self, teacher: LoadedModel) -> None:
        self._teacher = teacher

    def evaluate(self, student: LoadedModel) -> None:
        options, pair, device = self._options, (self._teacher, student), student.model.device
        memory_bytes = int(options.memory * 2**30) if options.memory else get_total_memory(device)
        max_context = min(get_context_length(loaded.model.config) for loaded in pair)
        contexts = sorted({min(context, max_context) for context in options.speed_context})
        vocab_size = min(len(LMHead.from_model(loaded.model).weight) for loaded in pair)
        for loaded in pair:
            _set_attention_backend(loaded.model, loaded.info.name, self._backends[loaded.info.name])
        for context, batch_size in create_progress_bar(
            "Timing", list(product(contexts, options.speed_batch)), unit="setting"
        ):
            generator = create_generator(options.seed, "speed")
            ids = draw_random_prompts(student.model, (batch_size, context), vocab_size, generator)
            gc.collect()  # A captured graph and its cache refer to each other.
            rates = _time_interleaved(
                [_TimedGeneration(loaded.model, ids.to(device), self._cache_type) for loaded in pair]
            )
            largest_batches = [_compute_largest_batch(loaded, context, memory_bytes) for loaded in pair]
            teacher_timing, student_timing = map(Timing, *rates, largest_batches)
            speed = Speed(
                student=student.info.name,
                context=context,
                batch_size=batch_size,
                attention=self._backends[student.info.name],
                cache=self._cache_type,
                memory_bytes=memory_bytes,
                teacher_timing=teacher_timing,
                student_timing=student_timing,
                decode_speedup=student_timing.decode.median / teacher_timing.decode.median,
            )
            self.speeds.append(speed)
