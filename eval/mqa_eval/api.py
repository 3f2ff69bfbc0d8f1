"""The evaluation, from options to results."""

from pathlib import Path

from mqa_core.checkpoint.source import resolve_model_source
from mqa_core.config.command import accept_keyword_options
from mqa_core.config.options import format_flag
from mqa_core.data.corpus import resolve_corpora, resolve_corpus
from mqa_core.errors import InputError
from mqa_eval.options import EvalOptions
from mqa_eval.report.card import check_card, update_card
from mqa_eval.report.html import check_report_path, write_report
from mqa_eval.report.redaction import assign_public_names, redact_evaluation
from mqa_eval.results import Evaluation


def _check_options(options: EvalOptions) -> None:
    for name in ("speed", "max_drift", "min_retrieval", "update_card"):
        if not options.student and getattr(options, name) is not getattr(EvalOptions, name):
            raise InputError(f"{format_flag(name)} compares a student with the teacher. Give --student.")
    if options.min_retrieval is not None and set(options.retrieval_context) == {0}:
        raise InputError("--min-retrieval needs a --retrieval-context above 0.")
    if options.kv_format == "fp8" and set(options.kv_bits) != {8}:
        raise InputError("--kv-format fp8 needs --kv-bits 8, and no other.")


@accept_keyword_options(EvalOptions)
def evaluate(options: EvalOptions) -> Evaluation:
    """Measure what converted models lost and gained against the original."""
    _check_options(options)
    if options.html:
        check_report_path(Path(options.html), options.overwrite)
    teacher = resolve_model_source(options.teacher, options.revision)
    students = list(map(resolve_model_source, options.student))
    corpora = resolve_corpora(options.data, options, for_evaluation=True)
    prompts = (
        resolve_corpus(options.prompts, None if corpora else options.text_column, for_evaluation=True)
        if options.prompts
        else None
    )
    for student in students if options.update_card else ():
        check_card(student)
    # Imported late, so that --help and a mistyped name do not wait for torch.
    from mqa_eval.runner import run_evaluation

    evaluation, continuations = run_evaluation(teacher, students, corpora, prompts, options)
    names = assign_public_names([teacher, *students])
    redacted = redact_evaluation(evaluation, names, assign_public_names(corpora), options.quote_text)
    if options.html:
        directories = {names[student.name]: student.directory for student in students}
        write_report(
            Path(options.html), redacted, directories, {names[name]: texts for name, texts in continuations.items()}
        )
    for student in students if options.update_card else ():
        update_card(student, redacted, names[student.name])
    return evaluation
