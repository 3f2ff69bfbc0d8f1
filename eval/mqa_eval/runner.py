"""Load each model once and apply every evaluator. At most the teacher and one student are in memory."""

from importlib.metadata import version

import torch

from mqa_core.architectures.kv_cache import DTYPE_BYTES, get_serving_dtype
from mqa_core.checkpoint.source import Source
from mqa_core.data.corpus import Corpus
from mqa_core.modeling.forward import measure_cache_layout
from mqa_core.modeling.loading import get_context_length, load_model, resolve_seq_len, validate_checkpoint
from mqa_core.modeling.tokenizer import load_tokenizer
from mqa_core.runtime.device import explain_out_of_memory, format_dtype, select_device, select_dtype
from mqa_core.storage.tensor_cache import TensorCache
from mqa_eval.evaluators.base import Evaluator, LoadedModel
from mqa_eval.evaluators.generations import ExampleEvaluator, GenerationEvaluator
from mqa_eval.evaluators.perplexity import PerplexityEvaluator
from mqa_eval.evaluators.retrieval import RetrievalEvaluator, resolve_context_lengths
from mqa_eval.evaluators.tasks import TaskEvaluator
from mqa_eval.evaluators.throughput import ThroughputEvaluator
from mqa_eval.options import DEFAULT_SEQ_LEN, EvalOptions
from mqa_eval.results import Evaluation, ModelInfo, Retrieval, Score
from mqa_eval.verdicts import check_limits


def _apply_evaluators(
    evaluators: list[Evaluator], source: Source, is_teacher: bool, device: torch.device, dtype: torch.dtype
) -> ModelInfo:
    model = load_model(source, device, dtype)
    # Sizes are for serving, which does not use the type that scoring computes in.
    cache_layout, serving_dtype = measure_cache_layout(model), get_serving_dtype(source.stored_dtype)
    info = ModelInfo(
        name=source.name,
        revision=source.commit,
        cache_dtype=serving_dtype,
        cache_bytes_per_token=cache_layout.compute_bytes(1, serving_dtype),
        weight_bytes=int(model.num_parameters() * DTYPE_BYTES[serving_dtype]),
    )
    for evaluator in evaluators:
        (evaluator.prepare if is_teacher else evaluator.evaluate)(LoadedModel(source, model, info, cache_layout))
    return info


def _sort_by_cache[Result: (Score, Retrieval)](results: list[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -(result.kv_bits or 16))


def run_evaluation(
    teacher: Source, students: list[Source], corpora: list[Corpus], prompts: Corpus | None, options: EvalOptions
) -> tuple[Evaluation, dict[str, list[str]]]:
    """Also return each model's continuations, which only the report shows."""
    sources, device = [teacher, *students], select_device(options.device)
    dtype = select_dtype(options.dtype, device, sources, for_evaluation=True)
    seq_len, tokenizer = resolve_seq_len(options.seq_len, DEFAULT_SEQ_LEN, sources), load_tokenizer(*sources)
    with (
        TensorCache(None, device, 0) as cache,
        explain_out_of_memory("Lower --batch-size, --seq-len, --retrieval-context or --speed-batch."),
    ):
        perplexity = PerplexityEvaluator(corpora, tokenizer, seq_len, options, cache)
        meta_models = {source.name: validate_checkpoint(source) for source in sources}
        max_length = min(get_context_length(model.config) for model in meta_models.values())
        lengths = resolve_context_lengths(options, max_length, tokenizer.is_encoder_decoder)
        retrieval = RetrievalEvaluator(tokenizer, lengths, options, perplexity.get_tokens) if lengths else None
        examples = ExampleEvaluator(tokenizer, max_length) if options.html else None
        generation = prompts and GenerationEvaluator(
            prompts, tokenizer, options.max_new_tokens, max_length, bool(students)
        )
        tasks = TaskEvaluator(tokenizer, options) if options.task else None
        throughput = ThroughputEvaluator(meta_models, device, options) if options.speed else None
        evaluators: list[Evaluator] = [
            item for item in (tasks, perplexity, retrieval, examples, generation, throughput) if item
        ]
        teacher_info = _apply_evaluators(evaluators, teacher, True, device, dtype)
        student_infos = [_apply_evaluators(evaluators, student, False, device, dtype) for student in students]
    scores, retrieval_results = (
        _sort_by_cache(perplexity.scores),
        _sort_by_cache(retrieval.results if retrieval else []),
    )
    evaluation = Evaluation(
        verdicts=check_limits(scores, retrieval_results, [student.name for student in students], options),
        teacher=teacher_info,
        students=student_infos,
        results=scores,
        retrieval=retrieval_results,
        generation=generation.results if generation else [],
        tasks=tasks.results if tasks else [],
        speed=throughput.speeds if throughput else [],
        seq_len=seq_len,
        stride=perplexity.stride,
        max_tokens=options.max_tokens,
        max_drift=options.max_drift,
        min_retrieval=options.min_retrieval,
        kv_format=options.kv_format,
        dtype=format_dtype(dtype),
        device=str(device),
        seed=options.seed,
        versions={package: version(package) for package in ("mqa-tools", "torch", "transformers")},
    )
    return evaluation, examples.continuations if examples else {}
