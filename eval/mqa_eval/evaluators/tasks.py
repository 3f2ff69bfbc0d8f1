"""Run lm-evaluation-harness tasks on each model, and pair the results by document."""

import io
import sys
from collections import defaultdict
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mqa_core.checkpoint.hub import limit_hub_timeout
from mqa_core.errors import InputError, summarize_error
from mqa_core.modeling.tokenizer import Tokenizer
from mqa_core.reporting import is_quiet
from mqa_core.runtime.cpu_tuning import use_onednn_matmul
from mqa_eval.evaluators.base import LoadedModel
from mqa_eval.options import EvalOptions
from mqa_eval.results import TaskScore
from mqa_eval.statistics import compute_ratio_interval

MetricKey = tuple[str, str, str]  # The task, the metric and the filter of its responses.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 16


class TaskEvaluator:
    def __init__(self, tokenizer: Tokenizer, options: EvalOptions) -> None:
        if not find_spec("lm_eval"):
            raise InputError("--task needs lm-evaluation-harness. Install it with: pip install 'mqa-tools[tasks]'")
        from lm_eval.tasks import TaskManager

        self._tokenizer, self._options = tokenizer, options
        self._names = [str(name) for name in options.task]
        # Indexing the library's own tasks takes seconds, which a YAML file does not need.
        self._manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in self._names))
        for name in self._names:
            if name not in self._manager.all_tasks and not Path(name).is_file():
                raise InputError(f"--task {name} is neither a task of lm-evaluation-harness nor a YAML file.")
        self.results: list[TaskScore] = []

    def _run_tasks(self, loaded: LoadedModel) -> tuple[dict[MetricKey, float], dict[MetricKey, dict[int, Any]]]:
        """Return each metric's aggregate, and its value for each document."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        model, options = loaded.model, self._options
        batch_size = options.batch_size or (_CPU_BATCH_SIZE if model.device.type == "cpu" else _GPU_BATCH_SIZE)
        with (
            redirect_stderr(io.StringIO()) if is_quiet() else nullcontext(),
            redirect_stdout(sys.stderr),
            use_onednn_matmul(model.device, model.dtype),
            limit_hub_timeout(),
        ):
            try:
                output = simple_evaluate(
                    HFLM(
                        model,
                        "seq2seq" if model.config.is_encoder_decoder else "causal",
                        tokenizer=self._tokenizer.backend,
                        batch_size=batch_size,
                    ),
                    tasks=self._names,
                    task_manager=self._manager,
                    limit=options.task_limit,
                    bootstrap_iters=0,
                    fewshot_random_seed=options.seed,
                    **dict.fromkeys(("random_seed", "numpy_random_seed", "torch_random_seed"), options.seed),
                )
            except (OSError, ValueError, KeyError) as error:
                raise InputError(f"Cannot run --task {', '.join(self._names)}: {summarize_error(error)}") from error
        values: dict[MetricKey, dict[int, Any]] = defaultdict(dict)
        for task, samples in output["samples"].items():
            for sample in samples:
                for metric in sample["metrics"]:
                    values[task, metric, sample["filter"]][sample["doc_id"]] = sample[metric]
        return {key: float(output["results"][key[0]][",".join(key[1:])]) for key in values}, values

    def prepare(self, teacher: LoadedModel) -> None:
        self._teacher_results = self._run_tasks(teacher)
        if not self._options.student:
            self._append_results(teacher, *self._teacher_results)

    def evaluate(self, student: LoadedModel) -> None:
        self._append_results(student, *self._run_tasks(student))

    def _append_results(
        self, loaded: LoadedModel, scores: dict[MetricKey, float], values: dict[MetricKey, dict[int, Any]]
    ) -> None:
        teacher_scores, teacher_values = self._teacher_results
        for key, by_document in values.items():
            (task, metric, filter_name), difference, interval = key, scores[key] - teacher_scores[key], None
            if all(np.isscalar(value) for value in by_document.values()):
                pairs = np.array([float(value) - teacher_values[key][index] for index, value in by_document.items()])
                if np.isclose(pairs.mean(), difference):  # A metric such as perplexity is not a mean of its values.
                    interval = compute_ratio_interval(pairs, np.ones(len(pairs)))
            name = metric if filter_name == "none" else f"{metric}, {filter_name}"
            self.results.append(
                TaskScore(
                    loaded.info.name,
                    task,
                    name,
                    len(by_document),
                    teacher_scores[key],
                    scores[key],
                    difference,
                    interval,
                )
            )
