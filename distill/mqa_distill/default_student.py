"""The student that is used without --student: mqa-convert's default output for this teacher."""

from pathlib import Path

import numpy as np
from accelerate import Accelerator

from mqa_convert import convert
from mqa_core.checkpoint.lineage import read_lineage, read_unversioned_sections
from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.checkpoint.source import SHORT_NAMES, Source, resolve_model_source
from mqa_core.errors import InputError
from mqa_core.reporting import logger
from mqa_distill.options import DistillOptions


def create_default_student(
    teacher: Source, directory: Path, options: DistillOptions, accelerator: Accelerator
) -> Source:
    if accelerator.is_main_process:
        logger.info(f"{directory} does not exist yet, so it is converted first.")
        arguments = options.get_shared_arguments() | {
            name: getattr(options, name) for name in ("seed", "quiet", "verbose")
        }
        arguments["minutes"] = options.minutes and options.minutes / 3
        convert(
            model=teacher.name, kv_heads=options.kv_heads or 1, head_dim=options.head_dim, output=directory, **arguments
        )
    accelerator.wait_for_everyone()
    return resolve_model_source(directory)


def _is_unhashed_conversion_of(student: Source, teacher: Source) -> bool:
    """An older recipe names its model without a hash, and that path may have been overwritten since."""
    name = str(read_unversioned_sections(student).get("convert", {}).get("model"))
    if SHORT_NAMES.get(name, name) != teacher.name and Path(name).resolve() != teacher.directory.resolve():
        return False
    expected, actual = Checkpoint(teacher), Checkpoint(student)
    return all(
        name in expected.tensors and np.array_equal(tensor.load_array(), expected.tensors[name].load_array())
        for name, tensor in actual.tensors.items()
        if not actual.architecture.is_attention_tensor(name)
    )


def check_default_student(student: Source, teacher: Source) -> None:
    """Two teachers can have the same directory name, and therefore the same default student."""
    base_hash = next((step.base_hash for step in reversed(read_lineage(student)) if step.command == "convert"), None)
    if not (base_hash == teacher.content_hash if base_hash else _is_unhashed_conversion_of(student, teacher)):
        raise InputError(
            f"The default student {student.name} was not converted from the weights of {teacher.name}. Convert this "
            "teacher with another --output, and give that as --student."
        )
