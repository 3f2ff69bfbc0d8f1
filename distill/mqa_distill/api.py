"""The distillation, from options to a checkpoint on disk."""

from pathlib import Path

from mqa_core.architectures.hf_config import parse_architecture
from mqa_core.checkpoint.output_names import get_conversion_directory, get_distillation_directory
from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.config.command import accept_keyword_options
from mqa_core.data.mixture import resolve_training_data
from mqa_core.errors import InputError
from mqa_core.storage.output_directory import OutputDirectory
from mqa_distill.options import DistillOptions
from mqa_distill.results import Distillation


@accept_keyword_options(DistillOptions)
def distill(options: DistillOptions) -> Distillation:
    """Train a converted model to predict as the original does."""
    teacher = resolve_model_source(options.teacher, options.revision)
    is_widened = options.head_dim and options.head_dim != parse_architecture(teacher).head_dim
    default_student = get_conversion_directory(teacher, options.kv_heads or 1, options.head_dim if is_widened else None)
    student = None
    if options.student or default_student.exists():
        student = resolve_model_source(options.student or default_student)
    architecture = parse_architecture(student or teacher)
    if student and architecture.adapted_from:
        raise InputError(f"The student {student.name} is not converted yet. Run mqa-convert on it first.")
    if student and options.kv_heads not in (None, architecture.kv_heads):
        raise InputError(f"--kv-heads is {options.kv_heads}, but {student.name} has {architecture.kv_heads} KV heads.")
    if student and options.head_dim not in (None, architecture.head_dim):
        raise InputError(
            f"--head-dim is {options.head_dim}, but the heads of {student.name} have {architecture.head_dim}."
        )
    corpus = resolve_training_data(options)
    default_output = get_distillation_directory(student.base_name if student else default_student.name)
    output = OutputDirectory(Path(options.output or default_output), options.overwrite)
    model_directories = [teacher.directory, student.directory if student else default_student]
    output.check_inputs(model_directories, corpus.files if corpus else ())
    # Imported late, so that --help and a mistyped name do not wait for torch.
    from mqa_distill.runner import run_distillation

    return run_distillation(teacher, student or default_student, corpus, output, options)
