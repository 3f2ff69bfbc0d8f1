"""The whole fit: estimate sensitivity, fit the layers in order, and tune them together."""

from mqa_convert.fit.context import FitContext
from mqa_convert.fit.end_to_end.tuning import tune_end_to_end
from mqa_convert.fit.layerwise.fit_layer import fit_layer, propagate_layer
from mqa_convert.fit.resume import LayerwiseState
from mqa_convert.fit.sensitivity import estimate_sensitivities
from mqa_convert.fit.value_rotation import rotate_values
from mqa_convert.results import FitReport
from mqa_core.checkpoint.writer import Replacements
from mqa_core.data.builtin_corpus import BUILTIN_TEXT_NAME
from mqa_core.data.generation import SAMPLED_TEXT_NAME
from mqa_core.data.mixture import CorpusMixture
from mqa_core.errors import RunError
from mqa_core.reporting import create_progress_bar, logger
from mqa_core.runtime.device import format_dtype


def fit_layers(context: FitContext, layer_count: int) -> LayerwiseState:
    """Fit the first `layer_count` layers, and save each in `context.state`. Saved layers are only run."""
    state, layerwise_state = context.state, LayerwiseState()
    if finished_count := sum(map(state.has_layer, range(layer_count))):
        logger.info(f"Resuming after layer {finished_count} of {layer_count}.")
    if not state.has_sensitivity(context.loader.architecture.converted_layer_indices[0]):  # It is saved last.
        for index, sensitivity in estimate_sensitivities(context):
            state.save_sensitivity(index, sensitivity)
    for batch in context.calibration.layerwise_batches:
        context.get_hidden_states("teacher", 0)[batch] = context.loader.embed_tokens(batch)
    with context.create_scratch_cache() as cache:
        for index in create_progress_bar("Fitting", range(layer_count), unit="layer"):
            if not state.has_layer(index):
                state.save_layer(index, *fit_layer(context, index, layerwise_state, cache))
            layerwise_state = state.load_layerwise_state(index)
            propagate_layer(context, index)
    return layerwise_state


def run_fit(context: FitContext, corpus: CorpusMixture | None) -> tuple[Replacements, FitReport]:
    loader, calibration = context.loader, context.calibration
    try:
        layerwise_state = fit_layers(context, loader.architecture.layer_count)
        with context.create_scratch_cache() as cache:
            get_tensors, scores = tune_end_to_end(context, layerwise_state, cache)
            replacements = context.state.save_final_tensors(
                loader.checkpoint, lambda index: rotate_values(loader.target, get_tensors(index), context.seed)
            )
    except RunError:
        context.state.clear()  # A resumed run would reach the same non-finite value.
        raise
    return replacements, FitReport(
        text=corpus.name if corpus else BUILTIN_TEXT_NAME if loader.target.is_encoder_decoder else SAMPLED_TEXT_NAME,
        split=corpus.split if corpus else None,
        tokens=sum(batch.token_count for batch in calibration.text),
        requested_tokens=context.requested_token_count,
        held_out_tokens=sum(batch.token_count for batch in calibration.validation),
        drift=scores.drift,
        kl=scores.kl,
        retrieval=scores.retrieval,
        dtype=format_dtype(loader.dtype),
        sampling_seconds=context.sampling_seconds,
    )
