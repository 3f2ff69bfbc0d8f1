"""Tune all attention layers together on the KL from the teacher, so that they compensate for each other's errors."""

from collections.abc import Callable
from itertools import batched

import torch
from torch import Tensor

from mqa_convert.fit.acceptance import Check
from mqa_convert.fit.calibration.dataset import Batch
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.end_to_end.scoring import score_outputs
from mqa_convert.fit.end_to_end.tuner import EndToEndTuner
from mqa_convert.fit.execution.activations import HiddenStates
from mqa_convert.fit.execution.sequential import run_forward
from mqa_convert.fit.resume import LayerwiseState
from mqa_convert.fit.sinks.rollback import SinkRollback
from mqa_core.reporting import create_progress_bar
from mqa_core.runtime.seeding import create_generator
from mqa_core.scores import ValidationScores, compute_retrieval_kl_limit
from mqa_core.storage.tensor_cache import TensorCache
from mqa_core.training.lr_schedule import compute_lr_multiplier

_TEACHER_CHUNK_BATCHES = 32


def _run_teacher(context: FitContext, batches: list[Batch], outputs: HiddenStates) -> None:
    loader = context.loader
    chunks = list(map(list, batched(batches, _TEACHER_CHUNK_BATCHES)))
    for chunk in create_progress_bar("Running the teacher", chunks, unit="chunk"):
        inputs = list(map(loader.embed_tokens, chunk))
        states = run_forward(loader.load_teacher_layer, range(loader.target.layer_count), chunk, inputs)
        for batch, hidden in zip(chunk, states, strict=True):
            outputs[batch] = hidden


def _list_checks(before: ValidationScores, after: ValidationScores) -> list[Check]:
    checks = [Check("KL", before.kl, after.kl)]
    if before.retrieval and after.retrieval:
        checks.append(
            Check(
                "retrieval KL",
                before.retrieval.kl,
                after.retrieval.kl,
                compute_retrieval_kl_limit(before.retrieval, after.retrieval),
            )
        )
    return checks


def tune_end_to_end(
    context: FitContext, state: LayerwiseState, cache: TensorCache
) -> tuple[Callable[[int], dict[str, Tensor]], ValidationScores]:
    """Return a function from a layer index to its final attention tensors, and their scores."""
    config, calibration, layer_count = context.config.end_to_end, context.calibration, context.loader.target.layer_count
    teacher_outputs, tuner = context.get_hidden_states("teacher", layer_count), EndToEndTuner(context, cache)

    def score_student() -> ValidationScores:
        outputs = tuner.run_layers(calibration.held_out, layer_count)
        return score_outputs(context, teacher_outputs, dict(zip(calibration.held_out, outputs, strict=True)))

    _run_teacher(context, calibration.retrieval_validation, teacher_outputs)
    before = score_student()
    context.get_hidden_states("student", layer_count).discard(calibration.layerwise_batches)
    if state.is_exact or not config.learning_rate:
        return tuner.get_initial_tensors, before
    _run_teacher(context, calibration.extra_text, teacher_outputs)
    batches, rollback = calibration.text + calibration.extra_text, SinkRollback(context, tuner, state.sink_layer_count)
    order = torch.randperm(len(batches), generator=create_generator(context.seed, "polish")).tolist()
    for step, index in enumerate(create_progress_bar("Tuning end to end", order, unit="step")):
        multiplier = compute_lr_multiplier(step, len(order), config.warmup_steps) * min(
            1, before.kl / config.full_rate_kl
        )
        tuner.step(batches[index], teacher_outputs[batches[index]], multiplier * config.learning_rate)
        if (step + 1) % context.config.sinks.check_interval == 0 or step + 1 == len(order):
            rollback.roll_back_on_regression()
    for halving_count in range(context.config.max_halving_count + 1):
        if halving_count:
            tuner.halve_update()
        after = score_student()
        sink_checks = [rollback.measure_change()] if halving_count and state.sink_layer_count else []
        if context.log.accept_if_passed(None, "tune_end_to_end", _list_checks(before, after) + sink_checks):
            return tuner.get_tensors, after
    return tuner.get_initial_tensors, before
