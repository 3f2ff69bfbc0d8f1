"""The mqa-eval command."""

from mqa_core.config.command import build_command
from mqa_eval.api import evaluate
from mqa_eval.options import EvalOptions
from mqa_eval.report.tables import build_tables, format_notes, format_summary, format_verdict
from mqa_eval.results import Evaluation


def _format_result(evaluation: Evaluation) -> str:
    from tabulate import tabulate

    blocks = [
        f"{table.title}\n{tabulate(table.rows, 'keys', disable_numparse=True)}" for table in build_tables(evaluation)
    ]
    summary = "\n".join(f"{status}  {line}".lstrip() for status, line in format_summary(evaluation))
    return "\n\n".join(filter(None, [summary, *blocks, "\n".join(format_notes(evaluation))]))


def _get_failure_message(evaluation: Evaluation) -> str | None:
    return " ".join(f"Failed {format_verdict(verdict)}" for verdict in evaluation.failed_verdicts) or None


main = build_command(EvalOptions, evaluate, _format_result, _get_failure_message)
