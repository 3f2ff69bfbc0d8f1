"""Check each student against the limits that the user gave."""

from mqa_eval.options import EvalOptions
from mqa_eval.results import Retrieval, Score, Verdict


def check_limits(
    scores: list[Score], retrieval: list[Retrieval], students: list[str], options: EvalOptions
) -> list[Verdict]:
    """Return one verdict for each limit, student and cache type, from its worst text or context length."""
    verdicts = []
    for student, kv_bits in dict.fromkeys(
        (score.student, score.kv_bits) for score in scores if score.student in students
    ):
        if (limit := options.max_drift) is not None:
            drift = max(item.drift for item in scores if (item.student, item.kv_bits) == (student, kv_bits))
            verdicts.append(Verdict(student, kv_bits, "max_drift", limit, drift, drift <= limit))
        if (limit := options.min_retrieval) is not None:
            results = (
                item for item in retrieval if (item.student, item.kv_bits) == (student, kv_bits) and item.is_conclusive
            )
            fraction = min((round(item.student_accuracy / item.teacher_accuracy, 9) for item in results), default=None)
            verdicts.append(
                Verdict(
                    student, kv_bits, "min_retrieval", limit, fraction, None if fraction is None else fraction >= limit
                )
            )
    return verdicts
