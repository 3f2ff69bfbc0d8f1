"""Validate the inputs of a distillation, resolve its defaults, and build the trainer."""

import copy
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from mqa_core.architectures.sizes import estimate_training_disk
from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.source import Source
from mqa_core.data.builtin_corpus import create_builtin_corpus
from mqa_core.data.mixture import CorpusMixture
from mqa_core.errors import InputError
from mqa_core.modeling.forward import supports_packing
from mqa_core.modeling.loading import get_context_length, load_model, resolve_seq_len, validate_checkpoint
from mqa_core.modeling.tokenizer import PAIR_TOKENS, Tokenizer, load_tokenizer
from mqa_core.reporting import logger
from mqa_core.runtime.device import format_dtype, get_total_memory, select_dtype
from mqa_core.storage.hashing import hash_files
from mqa_core.storage.output_directory import OutputDirectory, check_disk_space
from mqa_core.storage.workspace import Workspace
from mqa_distill.default_student import check_default_student, create_default_student
from mqa_distill.distributed import is_sharded, reduce_minimum, shard_frozen_model
from mqa_distill.loaders.base import DataLoader, TrainingBatch
from mqa_distill.loaders.factory import CorpusLoaders, resolve_on_policy_fraction
from mqa_distill.loaders.responder import Responder
from mqa_distill.loaders.sampled import SampledLoader
from mqa_distill.memory import move_beside_teacher
from mqa_distill.metrics_log import MetricsLog
from mqa_distill.migrations import identify_inputs_v1
from mqa_distill.options import DEFAULT_RETRIEVAL_FRACTION, DistillOptions
from mqa_distill.retrieval_mixing import RetrievalMixer
from mqa_distill.sizing import (
    count_affordable_steps,
    get_default_batch_size,
    get_default_seq_len,
    resolve_trained_scope,
    should_compile,
)
from mqa_distill.train_state import CheckpointManager, TrainState
from mqa_distill.train_step import TrainStep
from mqa_distill.trainable import compute_default_learning_rate, measure_lr_scale, select_trainable_parameters
from mqa_distill.trainer import Trainer
from mqa_distill.validation import Validator

# The loader checks the text itself, and the teacher's hash covers its revision.
_UNCHECKED_SETTINGS = ("text_column", "split", "revision", "grad_accum")


@dataclass(frozen=True)
class DistillationSetup:
    accelerator: Accelerator
    device: torch.device
    dtype: torch.dtype
    teacher: Source
    student: Checkpoint
    tokenizer: Tokenizer
    corpus: CorpusMixture | None
    corpus_loaders: CorpusLoaders | None
    on_policy_fraction: float
    options: DistillOptions  # With `seq_len`, `batch_size` and `train` resolved.
    seq_len: int
    global_batch_size: int

    @property
    def step_tokens(self) -> int:
        return self.global_batch_size * self.seq_len

    def get_resume_settings(self) -> dict[str, Any]:
        """Return what a resumed run must not change. A model may move, and a batch may be split differently."""
        settings = {
            name: value for name, value in self.options.get_settings().items() if name not in _UNCHECKED_SETTINGS
        }
        student, process_count = self.student.source, self.accelerator.num_processes
        return settings | {
            "teacher": self.teacher.content_hash,
            "student": student.content_hash + hash_files([student.config_path])[:8],
            "kv_heads": self.student.architecture.kv_heads,
            "head_dim": self.student.architecture.head_dim,
            "data": ("given" if len(self.options.data) == 1 else f"given {len(self.options.data)} times")
            if self.corpus
            else "absent",
            "batch_size": self.global_batch_size // process_count,
            "dtype": format_dtype(self.dtype),
            "num_processes": process_count,
            "reads_all_candidates": bool(self.corpus and self.corpus.corpora[0].reads_all_candidates),
        }


def prepare_distillation(
    accelerator: Accelerator,
    device: torch.device,
    teacher: Source,
    student: Source | Path,
    corpus: CorpusMixture | None,
    options: DistillOptions,
) -> DistillationSetup:
    """A `student` that is a Path does not exist yet. It is converted once everything else has been checked."""
    sources = [teacher] if isinstance(student, Path) else [teacher, student]
    tokenizer = load_tokenizer(*sources)
    default_seq_len = PAIR_TOKENS if tokenizer.is_encoder_decoder else get_default_seq_len(device, corpus is not None)
    seq_len = resolve_seq_len(options.seq_len, default_seq_len, sources)
    batch_size = options.batch_size or get_default_batch_size(device, seq_len)
    global_batch_size = batch_size * options.grad_accum * accelerator.num_processes
    mixture = corpus
    if tokenizer.is_encoder_decoder and not corpus:
        mixture = CorpusMixture([create_builtin_corpus(tokenizer, options.seed)], [1.0])
    corpus_loaders = CorpusLoaders.from_mixture(mixture, tokenizer, seq_len, options.seed) if mixture else None
    on_policy_fraction = resolve_on_policy_fraction(options, corpus_loaders, accelerator)
    teacher_count = validate_checkpoint(teacher).num_parameters()
    if isinstance(student, Path):
        student = create_default_student(teacher, student, options, accelerator)
    elif not options.student:
        check_default_student(student, teacher)
    validate_checkpoint(student)
    checkpoint, dtype = Checkpoint(student), select_dtype(options.dtype, device, [teacher])
    memory_bytes = get_total_memory(device) * (accelerator.num_processes if is_sharded(accelerator) else 1)
    options = resolve_trained_scope(options, teacher_count, checkpoint, dtype, memory_bytes)
    return DistillationSetup(
        accelerator=accelerator,
        device=device,
        dtype=dtype,
        teacher=teacher,
        student=checkpoint,
        tokenizer=tokenizer,
        corpus=corpus,
        corpus_loaders=corpus_loaders,
        on_policy_fraction=on_policy_fraction,
        options=replace(options, seq_len=seq_len, batch_size=batch_size),
        seq_len=seq_len,
        global_batch_size=global_batch_size,
    )


def _load_initial_state(
    setup: DistillationSetup, checkpoints: CheckpointManager, output: OutputDirectory, workspace: Workspace
) -> TrainState:
    options, state = setup.options, TrainState()
    if workspace.has_training_state and options.resume:
        student = setup.student.source
        state = checkpoints.load_state(
            partial(
                identify_inputs_v1,
                setup.teacher,
                student,
                setup.corpus.corpora[0] if setup.corpus else None,
                options.text_column,
            )
        )
    elif workspace.has_training_state and not options.overwrite:
        raise InputError(
            f"A run for {output.path} was interrupted. Pass --resume to continue, or --overwrite to restart."
        )
    setup.accelerator.wait_for_everyone()
    if not state.step:
        checkpoints.clear()
    return state


def _build_train_step(setup: DistillationSetup, workspace: Workspace) -> tuple[TrainStep, float]:
    """Also return the student's `measure_lr_scale`, which needs its weights before they are sharded."""
    accelerator, options, should_shard = setup.accelerator, setup.options, is_sharded(setup.accelerator)
    teacher = load_model(setup.teacher, setup.device, setup.dtype, keep_on_host=should_shard)
    student = load_model(setup.student.source, setup.device, setup.dtype, keep_on_host=True)
    lr_scale, frozen_row_mask = measure_lr_scale(student), select_trainable_parameters(student, setup.student, options)
    if should_shard:
        shard_frozen_model(teacher, setup.device)
    else:
        move_beside_teacher(student, teacher)
    if accelerator.is_main_process:
        trained_bytes = sum(weight.nbytes for weight in student.parameters() if weight.requires_grad)
        check_disk_space(workspace.root, estimate_training_disk(trained_bytes, setup.student.byte_count))
    use_compile = should_compile(options, setup.device, setup.student)
    return TrainStep(accelerator, teacher, student, options, frozen_row_mask, use_compile), lr_scale


def _count_steps(setup: DistillationSetup, train_step: TrainStep, start_time: float) -> int:
    windows = torch.arange(setup.seq_len + 1).repeat(setup.global_batch_size, 1) % setup.tokenizer.vocab_size
    if separator := setup.tokenizer.separator:  # Pairs of equal halves.
        windows[windows == separator[-1]] += 1
        windows[:, setup.seq_len // 2] = separator[-1]
    step_seconds = train_step.measure_step_seconds(TrainingBatch.from_windows(windows))
    loaders, elapsed_seconds = setup.corpus_loaders, time.perf_counter() - start_time
    is_generating = (
        not loaders or setup.on_policy_fraction > 0 or any(item.has_unanswered_rows for item in loaders.chat_loaders)
    )
    return reduce_minimum(count_affordable_steps(setup.options, elapsed_seconds, step_seconds, is_generating))


def _build_loader(setup: DistillationSetup, train_step: TrainStep, step_count: int, state: TrainState) -> DataLoader:
    accelerator, options, teacher, tokenizer = setup.accelerator, setup.options, train_step.teacher, setup.tokenizer
    if loaders := setup.corpus_loaders:
        # A sharded student runs only inside its wrapper, and has the teacher's class or one that was adapted from it.
        models = [teacher] if train_step.is_sharded else [teacher, train_step.student]
        can_pack = bool(loaders.chat_loaders) and all(map(supports_packing, models))
        responder = Responder(
            accelerator, teacher, train_step.student, tokenizer, options.seed, can_pack, train_step.is_sharded
        )
        loader = loaders.connect_models(responder, options.prompt_weight, state.on_policy_fraction)
    else:
        loader = SampledLoader(
            accelerator, teacher, tokenizer, setup.seq_len, setup.global_batch_size, step_count, options.seed
        )
    loader.load_state(copy.deepcopy(state.loader))
    return loader


def build_trainer(
    setup: DistillationSetup, output: OutputDirectory, workspace: Workspace, start_time: float
) -> Trainer:
    """--minutes counts from `start_time`, a value of `time.perf_counter`."""
    accelerator, options = setup.accelerator, setup.options
    checkpoints = CheckpointManager(workspace.training_state, accelerator, setup.get_resume_settings())
    state = _load_initial_state(setup, checkpoints, output, workspace)
    train_step, lr_scale = _build_train_step(setup, workspace)
    step_count = _count_steps(setup, train_step, start_time) if options.minutes and not state.step else options.steps
    assert step_count
    options, checkpoints.settings["steps"] = replace(options, steps=step_count), step_count
    logger.info(
        f"Training with --steps {step_count} --train {options.train} --batch-size {options.batch_size} "
        f"--seq-len {setup.seq_len} on {setup.device}, in {format_dtype(setup.dtype)}."
    )
    if state.step:
        logger.info(f"Resuming after step {state.step:,}.")
        checkpoints.load_tensors(train_step.get_state_tensors())
    else:
        state.peak_learning_rate = options.learning_rate or compute_default_learning_rate(
            lr_scale, options, step_count, setup.step_tokens
        )
        state.retrieval_fraction = (
            DEFAULT_RETRIEVAL_FRACTION if options.retrieval_fraction is None else options.retrieval_fraction
        )
        state.on_policy_fraction = setup.on_policy_fraction
    teacher, loader = train_step.teacher, _build_loader(setup, train_step, step_count, state)
    accelerator.init_trackers("mqa-distill", {name: str(value) for name, value in checkpoints.settings.items()})
    metrics_log = MetricsLog(workspace.training_state / METRICS_FILE, accelerator, setup.step_tokens)
    context_length = min(get_context_length(model.config) for model in (teacher, train_step.student))
    mixer = RetrievalMixer(setup.tokenizer, state.retrieval_fraction, context_length, options.seed)
    validator = Validator(train_step, loader.validation_batch, setup.tokenizer, context_length, options.seed)
    return Trainer(
        accelerator,
        train_step,
        loader,
        mixer,
        validator,
        checkpoints,
        metrics_log,
        state,
        options,
        setup.global_batch_size,
    )
