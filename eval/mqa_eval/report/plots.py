"""The plots of the HTML report, as SVG."""

import io
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from mqa_core.checkpoint.file_names import METRICS_FILE
from mqa_eval.report.tables import format_model_name
from mqa_eval.results import Evaluation

Lines = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Plot:
    title: str
    svg: bytes


def _draw_plot(title: str, x_label: str, y_label: str, lines: Lines, log_x: bool, colors: dict[str, str]) -> Plot:
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(5.6, 3.8), layout="constrained")
        axes = figure.subplots()
        handles = [
            axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=4, color=colors[label])[0]
            for label, points in lines.items()
        ]
        if log_x:
            axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.9g}"))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.update_datalim([(1, 0)], updatex=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(handles, [label[-80:] for label in lines], loc="outside lower left", fontsize=8, frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg")
    return Plot(title, svg.getvalue())


def _read_training_curves(student_directories: dict[str, Path]) -> Lines:
    curves: Lines = defaultdict(list)
    for name, directory in student_directories.items():
        if (directory / METRICS_FILE).exists():
            for line in (directory / METRICS_FILE).read_text(encoding="utf-8").splitlines():
                if "held_out_drift" in (row := json.loads(line)):
                    curves[name].append((row["tokens"], row["held_out_drift"]))
    return curves


def build_plots(evaluation: Evaluation, student_directories: dict[str, Path]) -> list[Plot]:
    teacher, texts = evaluation.teacher, {score.text for score in evaluation.results}
    by_cache: Lines = defaultdict(list)  # One line for each model and text, through its cache types.
    by_position: Lines = {}
    for score in evaluation.results:
        suffix = (f" on {score.text}" if len(texts) > 1 else "") + score.condition
        by_cache[teacher.name + suffix] = by_cache[teacher.name + suffix] or [(teacher.cache_bytes_per_token / 1024, 0)]
        by_cache[score.student + suffix].append((score.cache_bytes_per_token / 1024, score.drift))
        by_position[format_model_name(score) + suffix] = [(span.last, span.drift) for span in score.drift_by_position]
    by_length: Lines = {}
    by_depth: dict[int, Lines] = defaultdict(dict)
    for result in evaluation.retrieval:
        for name, field in ((teacher.name, "teacher_accuracy"), (format_model_name(result), "student_accuracy")):
            by_length.setdefault(name, []).append((result.context, getattr(result, field)))
            by_depth[result.context][name] = [(item.depth, getattr(item, field)) for item in result.by_depth]
    by_context: Lines = defaultdict(list)
    for speed in evaluation.speed:
        if speed.student == evaluation.speed[0].student:
            by_context[f"teacher, batch {speed.batch_size}"].append((speed.context, speed.teacher_timing.decode.median))
        point = (speed.context, speed.student_timing.decode.median)
        by_context[f"{speed.student}, batch {speed.batch_size}"].append(point)
    specifications = [
        ("Drift against cache size", "Cache per token (KiB)", "Drift (nats)", by_cache, True),
        ("Retrieval by length", "Context (tokens)", "Accuracy", by_length, True),
        *(
            (
                f"Retrieval by depth, in {length:,} tokens",
                "Depth of the fact (0 is the start)",
                "Accuracy",
                lines,
                False,
            )
            for length, lines in by_depth.items()
        ),
        ("Drift by position", "Position in the window", "Drift (nats)", by_position, True),
        ("Decode speed against context", "Context (tokens)", "Tokens/s", by_context, True),
        (
            "Training curve",
            "Training tokens",
            "Held-out drift (nats)",
            _read_training_curves(student_directories),
            False,
        ),
    ]
    labels = dict.fromkeys(label for _, _, _, lines, _ in specifications for label in lines)
    colors = {label: f"C{index}" for index, label in enumerate(labels)}  # A model has the same color in every plot.
    return [_draw_plot(title, x, y, lines, log_x, colors) for title, x, y, lines, log_x in specifications if lines]
