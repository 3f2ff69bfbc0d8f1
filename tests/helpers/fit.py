"""Run the fit with changes to FitConfig."""

from contextlib import contextmanager
from pathlib import Path

from mqa_convert.api import run_conversion
from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig, override_config
from mqa_convert.fit.context import open_fit
from mqa_convert.fit.layerwise.stage import Stage
from mqa_convert.fit.pipeline import fit_layers
from mqa_convert.methods import ConversionJob
from mqa_convert.options import ConvertOptions
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.data.mixture import resolve_training_data
from mqa_core.storage.workspace import Workspace

NO_END_TO_END = {"end_to_end.learning_rate": 0}


def convert_with(overrides, stage_log=None, **options):
    return run_conversion(ConvertOptions(**options), override_config(FitConfig(), overrides), stage_log or StageLog())


def remove_stages(*names):
    return {"layer_stages": tuple(name for name in FitConfig().layer_stages if name not in names)}


def create_scaling_stage(factor, base=Stage):
    class ScalingStage(base):
        def propose_weights(self):
            return self.fit.weights.replace_matrices([factor * matrix for matrix in self.fit.weights.matrices])

    return ScalingStage


@contextmanager
def open_fitted_layers(overrides, **options):
    """Yield the context and the layerwise state, after every layer is fitted and before end-to-end tuning."""
    source, workspace = resolve_model_source(options["model"]), Workspace.from_output(Path("unwritten"))
    target, corpus = (
        parse_architecture(source).resize_attention(options["kv_heads"]),
        resolve_training_data(ConvertOptions(**options)),
    )
    job = ConversionJob(
        source, target, corpus, ConvertOptions(**options), workspace, override_config(FitConfig(), overrides)
    )
    with workspace.lock(Path("unwritten")), open_fit(job) as context:
        yield context, fit_layers(context, target.layer_count)
