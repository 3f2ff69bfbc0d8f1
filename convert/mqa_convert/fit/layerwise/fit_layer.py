"""Fit one layer: merge its heads, then run the stages of `FitConfig.layer_stages`."""

from collections.abc import Iterator

from torch import Tensor

from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.context import FitContext
from mqa_convert.fit.execution.rope_probe import probe_rope_layout
from mqa_convert.fit.execution.weight_mapping import build_stored_tensors, read_rms_norms
from mqa_convert.fit.layerwise.gradient_tuning import TuneAttention, TuneQueryKey
from mqa_convert.fit.layerwise.merge_heads import (
    MergeTarget,
    list_averaged_candidates,
    merge_heads,
    merge_normalized_heads,
)
from mqa_convert.fit.layerwise.reconstruction import LayerReconstruction
from mqa_convert.fit.layerwise.refit_output import RefitOutput
from mqa_convert.fit.layerwise.stage import LayerFit, Stage
from mqa_convert.fit.resume import LayerwiseState
from mqa_convert.fit.sinks.detection import compute_first_token_stats
from mqa_convert.fit.sinks.repair import RepairSinks
from mqa_convert.fit.solvers.attention_weights import AttentionWeights, Sensitivity
from mqa_convert.fit.solvers.statistics import EPSILON, check_finite
from mqa_core.runtime.seeding import create_generator
from mqa_core.storage.tensor_cache import TensorCache

STAGES: dict[str, type[Stage]] = {
    "refit_output": RefitOutput,
    "tune_query_key": TuneQueryKey,
    "tune_attention": TuneAttention,
    "repair_sinks": RepairSinks,
}


def run_stages(fit: LayerFit, log: StageLog) -> None:
    stages = {name: STAGES[name](fit) for name in fit.config.layer_stages}
    for name in fit.config.layer_stages:
        if (stage := stages[name]).is_needed():
            previous_error, candidate = fit.error, stage.propose_weights()
            stage.was_accepted = log.accept_if_passed(fit.problem.student.index, name, stage.get_checks(candidate))
            fit.weights = candidate if stage.was_accepted else fit.weights
            fit.gains[name] = 1 - fit.error / max(previous_error, EPSILON)


def _pass_through_layer(context: FitContext, index: int, state: LayerwiseState) -> LayerwiseState:
    """A layer that is not converted can still build a sink, which end-to-end tuning must then keep."""
    layer = context.loader.load_teacher_layer(index)
    inputs, outputs = (context.get_hidden_states("teacher", index + offset) for offset in range(2))
    for batch in context.calibration.layerwise_batches:
        outputs[batch] = layer.run(inputs[batch], batch)[0]
    first_token = compute_first_token_stats(inputs, outputs, context.calibration, context.config.sinks)
    return state._replace(sink_layer_count=index + 1) if first_token.builds_sink else state


def _list_merge_candidates(
    context: FitContext, problem: LayerReconstruction, sensitivity: Sensitivity
) -> list[AttentionWeights]:
    config, architecture, weights = context.config.merge, context.loader.target, problem.teacher_weights
    target = MergeTarget(architecture.kv_heads, probe_rope_layout(problem.student), architecture.logit_correction)
    if norms := read_rms_norms(problem.teacher):
        inputs = problem.sample_inputs(config.norm_sample_tokens)
        merged = merge_normalized_heads(weights, norms, inputs, sensitivity, target, config)
    else:
        merged = merge_heads(weights, sensitivity, target, config)
    return [merged] if problem.teacher.has_linear_projections else [merged, *list_averaged_candidates(weights, merged)]


def fit_layer(
    context: FitContext, index: int, state: LayerwiseState, cache: TensorCache
) -> tuple[dict[str, Tensor], LayerwiseState]:
    """Return the student's attention tensors, in their stored dtypes, and the state for the next layer."""
    if index not in context.loader.target.converted_layer_indices:
        return {}, _pass_through_layer(context, index, state)
    config, sensitivity = context.config, context.state.load_sensitivity(index, context.loader.device)
    problem = LayerReconstruction(context, index, sensitivity.output, cache)
    first_token = compute_first_token_stats(
        problem.teacher_inputs, problem.teacher_outputs, context.calibration, config.sinks
    )
    sink_layer_count = index + 1 if first_token.builds_sink else state.sink_layer_count
    candidates = _list_merge_candidates(context, problem, sensitivity)
    check_finite([matrix for weights in candidates for matrix in weights.matrices], problem.student.name)
    # While the merge is lossless, the stages could only fit the rounding error of the compute type.
    lossless = [w for w in candidates if state.is_exact and problem.is_lossless(w, config.merge.lossless_tolerance)]
    if lossless:
        weights, state = lossless[-1], state._replace(sink_layer_count=sink_layer_count)
    else:
        weights = min(candidates, key=problem.compute_validation_error)
        fit = LayerFit(config, problem, first_token, state, create_generator(context.seed, f"layer {index}"), weights)
        run_stages(fit, context.log)
        improved = fit.gains.get("tune_attention", 0) > config.layer_tuning.min_gain
        weights = fit.weights
        state = LayerwiseState(False, 0 if improved else state.layers_without_improvement + 1, sink_layer_count)
    tensors = build_stored_tensors(problem.student, problem.whitening.unwhiten_weights(weights))
    check_finite(list(tensors.values()), problem.student.name)
    return tensors, state


def propagate_layer(context: FitContext, index: int) -> None:
    """Replace both models' hidden states before the saved layer `index` by those after it."""
    loader, batches = context.loader, context.calibration.layerwise_batches
    student = loader.load_student_layer(index)
    student.set_attention_tensors(context.state.load_layer(index, loader.device))
    layers = {"student": student}
    if batches[0] not in context.get_hidden_states("teacher", index + 1):  # Fitting the layer computes them.
        layers["teacher"] = loader.load_teacher_layer(index)

    def iterate_outputs() -> Iterator[Tensor]:
        for batch in batches:
            for model_name, layer in layers.items():
                output = layer.run(context.get_hidden_states(model_name, index)[batch], batch)[0]
                context.get_hidden_states(model_name, index + 1)[batch] = output
                yield output
            for model_name in ("teacher", "student"):
                context.get_hidden_states(model_name, index).discard([batch])

    check_finite(iterate_outputs(), student.name)
