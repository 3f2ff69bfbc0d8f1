"""The conversion, from options to a checkpoint on disk."""

import itertools
import time
from dataclasses import replace
from pathlib import Path

from mqa_convert.fit.acceptance import StageLog
from mqa_convert.fit.config import FitConfig
from mqa_convert.methods import METHODS, ConversionJob
from mqa_convert.options import ConvertOptions
from mqa_convert.plan import Plan, build_plan
from mqa_convert.results import Conversion, FitReport
from mqa_convert.targets import select_targets
from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.architectures.spec import Architecture
from mqa_core.checkpoint.lineage import create_lineage_step
from mqa_core.checkpoint.output_names import get_conversion_directory, get_distillation_directory
from mqa_core.checkpoint.provenance import Provenance
from mqa_core.checkpoint.source import Source, resolve_model_source
from mqa_core.config.command import accept_keyword_options, format_command
from mqa_core.data.mixture import resolve_training_data
from mqa_core.errors import InputError
from mqa_core.storage.output_directory import OutputDirectory
from mqa_core.storage.workspace import Workspace


def _format_next_command(source: Source, student: Path, options: ConvertOptions) -> str:
    default_output = get_distillation_directory(student.name)
    suffixes = itertools.chain([""], (f"-{index}" for index in itertools.count(2)))
    candidates = (student.parent / f"{default_output}{suffix}" for suffix in suffixes)
    output = next(
        path for path in candidates if not path.exists() and not Workspace.from_output(path).has_training_state
    )
    arguments = {"teacher": source.name, "student": student, "steps": 2000}
    return format_command(
        "distill", arguments | {"output": None if output == default_output else output} | options.get_shared_arguments()
    )


def _stage_conversion(job: ConversionJob, architecture: Architecture) -> FitReport | None:
    source, staging = job.source, job.workspace.staging
    provenance = Provenance(source, source)
    report = METHODS[job.options.method](job)
    if job.target.adapted_from:
        from mqa_convert.tokenizer_export import export_tokenizer

        export_tokenizer(source, staging)
    corpus = job.corpus if report else None
    options = replace(job.options, tokens=report.requested_tokens) if report else job.options
    step = create_lineage_step(options, source, {"model": source}, corpus, report.tokens if report else 0)
    drift, retrieval = ((report.drift, report.held_out_tokens), report.retrieval) if report else (None, None)
    provenance.write_files(staging, step, corpus, (architecture, job.target), drift, retrieval)
    return report


def run_conversion(options: ConvertOptions, fit_config: FitConfig, stage_log: StageLog) -> Conversion | Plan:
    start_time = time.perf_counter()
    source = resolve_model_source(options.model, options.revision)
    architecture = parse_architecture(source)
    targets = select_targets(source.name, architecture, options)
    plan = build_plan(source, architecture, targets, options)
    if options.dry_run:
        return plan
    (target,), corpus = targets, resolve_training_data(options)
    default_output = get_conversion_directory(
        source, target.kv_heads, target.head_dim if target.width_factor > 1 else None
    )
    output = OutputDirectory(Path(options.output or default_output), options.overwrite)
    output.check_inputs([source.directory], corpus.files if corpus else ())
    workspace = output.workspace
    if workspace.has_training_state and not options.overwrite:
        raise InputError(
            f"A distillation into {output.path} was interrupted. Finish it with mqa-distill --resume, "
            "or choose another --output."
        )
    with output.stage(workspace, workspace.fit_state):
        job = ConversionJob(source, target, corpus, options, workspace, fit_config, stage_log)
        report = _stage_conversion(job, architecture)
    return Conversion(
        model=source.name,
        revision=source.commit,
        output=output.path,
        method=options.method,
        new_class=plan.new_class,
        before=plan.source,
        after=plan.targets[0],
        context=plan.context,
        batch_size=plan.batch_size,
        fit=report,
        seconds=time.perf_counter() - start_time,
        next_command=_format_next_command(source, output.path, options),
    )


@accept_keyword_options(ConvertOptions)
def convert(options: ConvertOptions) -> Conversion | Plan:
    """Convert a checkpoint to fewer KV heads. Stock transformers loads the result."""
    return run_conversion(options, FitConfig(), StageLog())
