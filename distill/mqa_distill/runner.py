"""One distillation: train, write the checkpoint, and report."""

import shutil
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_core.checkpoint.lineage import create_lineage_step
from mqa_core.checkpoint.provenance import Provenance
from mqa_core.checkpoint.source import Source
from mqa_core.checkpoint.writer import write_checkpoint
from mqa_core.config.command import format_command
from mqa_core.data.mixture import CorpusMixture
from mqa_core.data.splits import select_split
from mqa_core.errors import InputError
from mqa_core.reporting import configure_verbosity
from mqa_core.runtime.device import explain_out_of_memory, format_dtype
from mqa_core.storage.output_directory import OutputDirectory
from mqa_distill.distributed import open_accelerator
from mqa_distill.export import build_replacements
from mqa_distill.options import DistillOptions
from mqa_distill.results import Distillation
from mqa_distill.setup import DistillationSetup, build_trainer, prepare_distillation
from mqa_distill.sizing import adopt_saved_settings
from mqa_distill.train_state import read_saved_settings
from mqa_distill.trainer import Trainer

_MEMORY_ADVICE = "Lower --batch-size (and raise --grad-accum) or --seq-len, or use --train attention or lora."


def _count_held_out_tokens(trainer: Trainer) -> int:
    return int(trainer.loader.validation_batch.token_weights.count_nonzero())


def _write_output(setup: DistillationSetup, trainer: Trainer, provenance: Provenance, directory: Path) -> None:
    state, student, corpus = trainer.state, setup.student, setup.corpus
    best_path = trainer.checkpoints.get_best_path(state.best_step)
    replacements = build_replacements(student, trainer.train_step.student, best_path) if state.best_step else {}
    write_checkpoint(student, replacements, student.architecture, directory)
    shutil.copyfile(trainer.metrics_log.path, directory / METRICS_FILE)
    options = replace(
        trainer.options,
        learning_rate=state.peak_learning_rate,
        retrieval_fraction=state.retrieval_fraction,
        on_policy_fraction=state.on_policy_fraction,
    )
    inputs = {"teacher": setup.teacher, "student": student.source}
    step = create_lineage_step(options, setup.teacher, inputs, corpus, state.best_step * setup.step_tokens)
    teacher_architecture = None
    with suppress(InputError):  # The teacher can be any model with the same tokenizer.
        teacher_architecture = parse_architecture(setup.teacher)
    drift = state.best_drift, _count_held_out_tokens(trainer)
    architectures = teacher_architecture, student.architecture
    provenance.write_files(directory, step, corpus, architectures, drift, state.best_retrieval)


def _format_next_command(setup: DistillationSetup, output_directory: Path) -> str:
    arguments = setup.options.get_shared_arguments() | {"data_weight": None}
    splits = set()
    for corpus in setup.corpus.corpora if setup.corpus else ():
        try:  # Prefer an evaluation split, if the data set has exactly one.
            splits.add(corpus.split and select_split(corpus.name, list(corpus.splits), None, for_evaluation=True))
        except InputError:
            splits.add(corpus.split)
    arguments["split"] = names.pop() if len(names := splits - {None}) == 1 else None
    return format_command("eval", {"teacher": setup.teacher.name, "student": output_directory} | arguments)


def _build_report(setup: DistillationSetup, trainer: Trainer, output_directory: Path, seconds: float) -> Distillation:
    state = trainer.state
    return Distillation(
        teacher=setup.teacher.name,
        student=setup.student.source.name,
        output=output_directory,
        text=trainer.loader.name,
        split=setup.corpus.split if setup.corpus else None,
        train=str(setup.options.train),
        batch_size=setup.global_batch_size,
        seq_len=setup.seq_len,
        steps=state.step,
        tokens=state.step * setup.step_tokens,
        tokens_per_second=state.step * setup.step_tokens / state.training_seconds,
        passes_over_text=max(1.0, state.loader.consumed_window_count / state.loader.unique_window_count),
        skipped_steps=state.skipped_steps,
        learning_rate=state.peak_learning_rate,
        held_out_tokens=_count_held_out_tokens(trainer),
        drift_before=state.first_drift,
        drift_after=state.best_drift,
        kl_before=state.first_kl,
        kl_after=state.best_kl,
        retrieval_before=state.first_retrieval,
        retrieval_after=state.best_retrieval,
        best_step=state.best_step,
        dtype=format_dtype(setup.dtype),
        seconds=seconds,
        next_command=_format_next_command(setup, output_directory),
    )


def run_distillation(
    teacher: Source,
    student: Source | Path,
    corpus: CorpusMixture | None,
    output: OutputDirectory,
    options: DistillOptions,
) -> Distillation:
    start_time, workspace = time.perf_counter(), output.workspace
    with (
        open_accelerator(output.path, options) as (accelerator, device),
        configure_verbosity(options.quiet or not accelerator.is_main_process, options.verbose),
    ):
        if options.resume and workspace.has_training_state:
            settings = read_saved_settings(workspace.training_state)
            options = adopt_saved_settings(options, settings)
            if corpus and settings.get("reads_all_candidates", True):
                corpus = replace(corpus, corpora=[replace(item, reads_all_candidates=True) for item in corpus.corpora])
        setup = prepare_distillation(accelerator, device, teacher, student, corpus, options)
        provenance = Provenance(setup.student.source, teacher)
        with (
            explain_out_of_memory(_MEMORY_ADVICE),
            output.stage(workspace, workspace.training_state) if accelerator.is_main_process else nullcontext(),
        ):
            trainer = build_trainer(setup, output, workspace, start_time)
            trainer.train()
            if accelerator.is_main_process:
                with trainer.save_on_error():
                    _write_output(setup, trainer, provenance, workspace.staging)
        accelerator.wait_for_everyone()
        return _build_report(setup, trainer, output.path, time.perf_counter() - start_time)
