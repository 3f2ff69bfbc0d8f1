"""Remove the user's directory names and text from an evaluation, since a report gets published."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mqa_core.checkpoint.source import Source
from mqa_core.data.corpus import Corpus
from mqa_eval.results import Evaluation, Score


def assign_public_names(inputs: Sequence[Source | Corpus]) -> dict[str, str]:
    """Map each name to one without directories. Equal ones are numbered in the order of the command line."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for name, public_name in {item.name: item.public_name for item in inputs}.items():
        counts[public_name] += 1
        names[name] = public_name + (f" ({counts[public_name]})" if counts[public_name] > 1 else "")
    return names


def redact_evaluation(
    evaluation: Evaluation, model_names: dict[str, str], text_names: dict[str, str], quote_text: bool
) -> Evaluation:
    def redact_score(score: Score) -> Score:
        can_quote = quote_text or score.text not in text_names  # Otherwise the teacher wrote it.
        return replace(
            score,
            text=text_names.get(score.text, score.text),
            worst_windows=[window if can_quote else replace(window, text="") for window in score.worst_windows],
        )

    evaluation = replace(evaluation, results=list(map(redact_score, evaluation.results)))
    lists: dict[str, Any] = {
        field: [replace(item, student=model_names[item.student]) for item in getattr(evaluation, field)]
        for field in Evaluation.RESULT_FIELDS
    }
    return replace(
        evaluation,
        teacher=replace(evaluation.teacher, name=model_names[evaluation.teacher.name]),
        students=[replace(info, name=model_names[info.name]) for info in evaluation.students],
        **lists,
    )
