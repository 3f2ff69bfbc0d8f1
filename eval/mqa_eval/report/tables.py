"""An evaluation as rows of text, for the terminal and the HTML report."""

from dataclasses import dataclass

from mqa_core.config.options import format_flag
from mqa_core.data.corpus import format_text_name
from mqa_core.reporting import format_bytes
from mqa_eval.results import Evaluation, Generation, Rate, Retrieval, Score, Speed, TaskScore, Verdict


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]


def _format_number(value: float) -> str:
    return f"{value:,.2f}" if value < 1e6 else f"{value:.2e}"


def _format_rate(rate: Rate) -> str:
    return f"{rate.median:,.1f} ({rate.low:,.1f} to {rate.high:,.1f})"


def format_model_name(item: Score | Retrieval | Verdict) -> str:
    return f"{item.student}, {item.kv_bits}-bit cache" if item.kv_bits else item.student


def format_verdict(verdict: Verdict) -> str:
    name, limit = format_model_name(verdict), f"{format_flag(verdict.option)} {verdict.limit:g}"
    if verdict.value is None:
        return f"{limit}: {name} cannot be judged, since the teacher itself does not retrieve."
    if verdict.option == "max_drift":
        return f"{limit}: {name} has a drift of {verdict.value:+.3f}."
    return f"{limit}: {name} has {verdict.value:.2f} of the teacher's accuracy."


def format_summary(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return the opening lines, each with its status or "": the verdicts, then the cache that was saved."""
    statuses, before = {True: "PASS", False: "FAIL", None: "NO CONCLUSION"}, evaluation.teacher.cache_bytes_per_token
    sizes = {format_model_name(score): score.cache_bytes_per_token for score in evaluation.results}
    return [(statuses[verdict.passed], format_verdict(verdict)) for verdict in evaluation.verdicts] + [
        (
            "",
            f"{name} saves {1 - size / before:.0%} of the cache, at {format_bytes(size)} per token.",
        )
        for name, size in sizes.items()
        if name != evaluation.teacher.name
    ]


def _build_retrieval_row(result: Retrieval) -> dict[str, str]:
    return {
        "Student": format_model_name(result),
        "Context": f"{result.context:,}",
        "Facts": str(result.answers),
        "Accuracy": f"{result.teacher_accuracy:.0%} -> {result.student_accuracy:.0%}",
        "Loss (nats)": f"{result.teacher_loss:.2f} -> {result.student_loss:.2f}",
        "Of teacher": f"{result.student_accuracy / result.teacher_accuracy:.2f}"
        if result.is_conclusive
        else "the teacher fails, so no conclusion",
    }


def _build_generation_row(result: Generation) -> dict[str, str]:
    teacher, student = result.teacher_rates, result.student_rates
    row = {
        "Student": result.student,
        "Stops": f"{teacher.stop_rate:.0%} -> {student.stop_rate:.0%}",
        "Loops": f"{teacher.loop_rate:.0%} -> {student.loop_rate:.0%}",
        "Mean tokens": f"{teacher.mean_tokens:.0f} -> {student.mean_tokens:.0f}",
    }
    if teacher.tool_call_rate is not None:
        row["Valid tool calls"] = f"{teacher.tool_call_rate:.0%} -> {student.tool_call_rate:.0%}"
    return row


def _build_task_row(result: TaskScore) -> dict[str, str]:
    interval = result.difference_interval
    return {
        "Student": result.student,
        "Task": result.task,
        "Metric": result.metric,
        "Documents": f"{result.documents:,}",
        "Score": f"{result.teacher_score:.3f} -> {result.student_score:.3f}",
        "Difference": f"{result.difference:+.3f}" + (f" ± {interval[1] - result.difference:.3f}" if interval else ""),
    }


def _build_quality_row(score: Score) -> dict[str, str]:
    interval = score.drift_interval
    return {
        "Student": format_model_name(score),
        "Perplexity": _format_number(score.student_perplexity),
        "Drift (nats)": f"{score.drift:+.3f}" + (f" ± {interval[1] - score.drift:.3f}" if interval else ""),
        **({} if score.assistant_drift is None else {"Assistant drift": f"{score.assistant_drift:+.3f}"}),
        "Drift (%)": _format_number(score.drift_percent),
        "Mean KL": f"{score.mean_kl:.3f}",
        "99% KL": f"{score.p99_kl:.2f}",
        "Top-1": f"{score.top1_agreement:.1%}",
        "Bits/byte": f"{score.student_bits_per_byte:.3f}" if score.student_bits_per_byte else "",
    }


def _build_speed_row(speed: Speed) -> dict[str, str]:
    teacher, student = speed.teacher_timing, speed.student_timing
    ranges_overlap = student.decode.low <= teacher.decode.high and teacher.decode.low <= student.decode.high
    memory = format_bytes(speed.memory_bytes)
    return {
        "Context": f"{speed.context:,}",
        "Batch": str(speed.batch_size),
        "Prefill": f"{teacher.prefill.median:,.0f} -> {student.prefill.median:,.0f}",
        "Teacher decode": _format_rate(teacher.decode),
        "Student decode": _format_rate(student.decode),
        "Speed-up": f"{speed.decode_speedup:.2f}x" + (" (within noise)" if ranges_overlap else ""),
        f"Largest batch in {memory}": f"{teacher.largest_batch:,} -> {student.largest_batch:,}",
    }


def build_tables(evaluation: Evaluation) -> list[Table]:
    tables = []
    for text, condition in dict.fromkeys((score.text, score.condition) for score in evaluation.results):
        scores = [score for score in evaluation.results if (score.text, score.condition) == (text, condition)]
        name, perplexity = format_text_name(text, scores[0].split), _format_number(scores[0].teacher_perplexity)
        title = f"On {name}{condition}: {scores[0].tokens:,} tokens, teacher perplexity {perplexity}"
        tables.append(Table(title, [_build_quality_row(score) for score in scores]))
    if evaluation.retrieval:
        tables.append(Table("Retrieval, teacher -> student", list(map(_build_retrieval_row, evaluation.retrieval))))
    for result in evaluation.generation[:1]:
        title = f"{result.prompts:,} greedy responses of up to {result.max_new_tokens:,} tokens, teacher -> student"
        tables.append(Table(title, list(map(_build_generation_row, evaluation.generation))))
    if evaluation.tasks:
        tables.append(Table("Tasks, teacher -> student", list(map(_build_task_row, evaluation.tasks))))
    sizes = [
        {
            "Model": info.name,
            "Type": info.cache_dtype,
            "Cache/token": format_bytes(info.cache_bytes_per_token),
            "Of teacher": f"{info.cache_bytes_per_token / evaluation.teacher.cache_bytes_per_token:.1%}",
            "Weights": format_bytes(info.weight_bytes),
        }
        for info in (evaluation.teacher, *evaluation.students)
    ]
    tables.append(Table("Memory", sizes))
    for student in dict.fromkeys(speed.student for speed in evaluation.speed):
        speeds = [speed for speed in evaluation.speed if speed.student == student]
        title = f"Tokens/s, teacher -> {student} ({speeds[0].attention} attention, {speeds[0].cache} cache)"
        tables.append(Table(title, [_build_speed_row(speed) for speed in speeds]))
    return tables


def format_notes(evaluation: Evaluation) -> list[str]:
    method = (
        f"Windows of {evaluation.seq_len:,} tokens at stride {evaluation.stride:,}, in {evaluation.dtype} on "
        f"{evaluation.device}, seed {evaluation.seed}. ± is a 95% interval."
    )
    if any(score.kv_bits for score in evaluation.results):
        method += f" Quantized caches are in the {evaluation.kv_format} format."
    return [method] + [
        f"{score.student} was fitted on {score.text}, so its drift there is underestimated. Score other text."
        for score in evaluation.results
        if score.fitted_on_text and not score.kv_bits and not score.has_long_rope
    ]
