"""Run the fit with changes to FitConfig, and print the held-out metrics of each layer and stage.

\b
Example: ablation.py MODEL --kv-heads 1 --layers 4 --set merge.als_iteration_count=0 --set "layer_stages=[refit_output]"
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import yaml

from measure import print_table
from mqa_convert.api import run_conversion
from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig, override_config
from mqa_convert.fit.context import open_fit
from mqa_convert.fit.end_to_end.scoring import score_outputs
from mqa_convert.fit.execution.layer_runner import Layer
from mqa_convert.fit.execution.sequential import run_forward
from mqa_convert.fit.pipeline import fit_layers
from mqa_convert.methods import ConversionJob
from mqa_convert.options import ConvertOptions
from mqa_convert.results import Conversion
from mqa_convert.targets import select_targets
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.data.mixture import resolve_training_data
from mqa_core.reporting import configure_verbosity
from mqa_core.runtime.allocator import retain_freed_memory
from mqa_core.scores import ValidationScores
from mqa_core.storage.workspace import Workspace


def _parse_overrides(_: click.Context, __: click.Parameter, assignments: tuple[str, ...]) -> FitConfig:
    values = {name: yaml.safe_load(text) for name, _, text in (assignment.partition("=") for assignment in assignments)}
    try:
        return override_config(FitConfig(), {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})
    except KeyError as error:
        raise click.BadParameter(error.args[0]) from None


def _fit_first_layers(
    options: ConvertOptions, config: FitConfig, log: StageLog, layer_count: int, directory: Path
) -> ValidationScores:
    """The remaining layers are the teacher's, so the result is still measured on the model's predictions."""
    source = resolve_model_source(options.model)
    (target,) = select_targets(source.name, parse_architecture(source), options)
    corpus, layer_count = resolve_training_data(options), min(layer_count, target.layer_count)
    with open_fit(ConversionJob(source, target, corpus, options, Workspace(directory), config, log)) as context:
        fit_layers(context, layer_count)
        loader, batches = context.loader, context.calibration.held_out

        def load_hybrid_layer(index: int) -> Layer:
            if index >= layer_count:
                return loader.load_teacher_layer(index)
            layer = loader.load_student_layer(index)
            layer.set_attention_tensors(context.state.load_layer(index, loader.device))
            return layer

        inputs, indices = list(map(loader.embed_tokens, batches)), range(target.layer_count)
        outputs = (
            run_forward(load, indices, batches, inputs) for load in (loader.load_teacher_layer, load_hybrid_layer)
        )
        return score_outputs(context, *(dict(zip(batches, states, strict=True)) for states in outputs))


@click.command(help=__doc__)
@click.argument("model")
@click.option("--kv-heads", type=int)
@click.option("--head-dim", type=int)
@click.option("--data")
@click.option("--tokens", type=int)
@click.option("--seed", type=int)
@click.option("--verbose", is_flag=True)
@click.option("--set", "config", multiple=True, metavar="FIELD=YAML", callback=_parse_overrides)
@click.option("--layers", type=click.IntRange(1), help="Fit only the first N layers, and write nothing.")
@click.option("--output", help="Keep the checkpoint.")
def main(config: FitConfig, layers: int | None, output: str | None, **options: Any) -> None:
    retain_freed_memory()
    log, start_time = StageLog(), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=".") as directory, configure_verbosity(False, options["verbose"]):
        convert_options = ConvertOptions(output=output or Path(directory, "output"), **options)
        if layers:
            scores = _fit_first_layers(convert_options, config, log, layers, Path(directory))
        else:
            result = run_conversion(convert_options, config, log)
            assert isinstance(result, Conversion) and result.fit
            scores = ValidationScores(result.fit.drift, result.fit.kl, result.fit.retrieval)
    print_table(
        [
            {"Layer": "all" if result.layer_index is None else result.layer_index, "Stage": result.stage}
            | {"Metric": check.metric, "Before": check.before, "After": check.after, "Accepted": result.is_accepted}
            for result in log.results
            for check in result.checks
        ]
    )
    print(f"Held-out KL {scores.kl:.4f}, drift {scores.drift:+.4f}, in {time.perf_counter() - start_time:.0f} s.")
    print(scores.retrieval)


if __name__ == "__main__":
    main()
