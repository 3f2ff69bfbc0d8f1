"""The training loop: step, validate, save and stop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from accelerate import Accelerator

from mqa_core.errors import InputError, RunError, summarize_error
from mqa_core.reporting import create_progress_bar, logger
from mqa_core.scores import ValidationScores, compute_retrieval_kl_limit, format_retrieval
from mqa_core.training.lr_schedule import compute_lr_multiplier
from mqa_distill.loaders.base import DataLoader
from mqa_distill.metrics_log import MetricsLog
from mqa_distill.options import DistillOptions
from mqa_distill.prefetch import BatchPrefetcher
from mqa_distill.retrieval_mixing import RetrievalMixer
from mqa_distill.signals import defer_termination
from mqa_distill.train_state import CheckpointManager, TrainState
from mqa_distill.train_step import TrainStep
from mqa_distill.validation import Validator

_SAVE_INTERVAL_SECONDS = 600
_MAX_CONSECUTIVE_SKIPS = 3
_MIN_VALIDATION_INTERVAL = 50
_MAX_WARMUP_STEPS = 50


class _DivergenceError(RunError):
    """Resuming would diverge again, so the state is not saved."""


@dataclass
class Trainer:
    accelerator: Accelerator
    train_step: TrainStep
    loader: DataLoader
    mixer: RetrievalMixer
    validator: Validator
    checkpoints: CheckpointManager
    metrics_log: MetricsLog
    state: TrainState
    options: DistillOptions
    batch_size: int  # Over all processes.

    def __post_init__(self) -> None:
        self._saved_step, self._save_time = self.state.step, time.monotonic()
        assert self.options.steps
        self._step_count = self.options.steps
        self._prefetcher = BatchPrefetcher(self.loader, self.mixer, self.batch_size)

    def _save_state(self, should_wait: bool = True) -> None:
        self.checkpoints.save(self.state, self.train_step.get_state_tensors())
        if should_wait:
            self.checkpoints.wait_for_writes()
        self._saved_step, self._save_time = self.state.step, time.monotonic()

    @contextmanager
    def save_on_error(self) -> Iterator[None]:
        """Save after an error, unless the weights are half updated or saving would wait for other processes."""
        try:
            yield
        except Exception as error:
            train_step = self.train_step
            is_collective = isinstance(error, InputError)  # Every process reads the same data.
            can_save = not train_step.is_updating and (is_collective or not train_step.is_sharded)
            if can_save and self.state.step > self._saved_step and not isinstance(error, _DivergenceError):
                try:
                    self._save_state()
                    logger.warning(f"Saved at step {self.state.step}. Fix the error, and add --resume to the command.")
                except (OSError, RuntimeError, MemoryError) as save_error:
                    logger.warning(f"The training state could not be saved: {summarize_error(save_error)}")
            raise
        finally:
            with suppress(OSError):  # Only an earlier error leaves a write pending, and that one is reported.
                self.checkpoints.wait_for_writes()

    def _is_best(self, scores: ValidationScores) -> bool:
        """The training objective decides, among weights that retrieve no worse than the initial ones."""
        state, weight = self.state, self.options.next_token_share
        before, after = state.first_retrieval, scores.retrieval
        if before and after and not after.kl <= compute_retrieval_kl_limit(before, after):
            return False
        # KL is the expected drift on the teacher's own text, with far less variance.
        return (1 - weight) * (scores.kl - state.best_kl) + weight * (scores.drift - state.best_drift) < 0

    def _validate(self) -> dict[str, float]:
        state, scores = self.state, self.validator.compute_scores()
        drift, kl, retrieval = scores
        logger.debug(
            f"Step {state.step}: held-out drift {drift:+.4f}, KL {kl:.4f}, retrieval {format_retrieval(retrieval)}"
        )
        if not state.step:
            if not math.isfinite(drift):
                raise RunError("The student or the teacher gives non-finite logits before training. Check its weights.")
            state.first_drift, state.first_kl, state.first_retrieval = scores
            state.best_drift, state.best_kl, state.best_retrieval = scores
        elif self._is_best(scores):
            self.checkpoints.save_best(state.step, self.train_step.weights)
            state.best_drift, state.best_kl, state.best_retrieval = scores
            state.best_step = state.step
        state.loader = self._prefetcher.record_validation(kl) or state.loader
        metrics = {"held_out_drift": drift, "held_out_kl": kl}
        if retrieval:
            metrics |= {"held_out_retrieval": retrieval.student_accuracy, "held_out_retrieval_kl": retrieval.kl}
        return metrics

    def _run_step(self) -> dict[str, float]:
        state, step_count = self.state, self._step_count
        warmup_steps = min(_MAX_WARMUP_STEPS, max(1, step_count // 10))
        learning_rate = state.peak_learning_rate * compute_lr_multiplier(state.step, step_count, warmup_steps)
        self._prefetcher.prepare_batch()
        start_time = time.perf_counter()
        batch, loader_state = self._prefetcher.take_batch()
        prefetch = self._prefetcher.prefetch_batch if state.step + 1 < step_count else lambda: None
        loss, grad_norm = self.train_step.run(batch, learning_rate, prefetch)
        seconds = time.perf_counter() - start_time
        state.step, state.loader = state.step + 1, loader_state
        state.training_seconds += seconds
        throughput = self.metrics_log.step_tokens / seconds
        return {"loss": loss, "grad_norm": grad_norm, "learning_rate": learning_rate, "tokens_per_second": throughput}

    def _log_pending_metrics(self) -> None:
        state, options = self.state, self.options
        if state.pending_metrics is None:
            return
        interval = options.eval_every or max(_MIN_VALIDATION_INTERVAL, self._step_count // 10)
        is_due = state.step % interval == 0 or state.step == self._step_count or self._prefetcher.needs_validation
        if is_due and "held_out_kl" not in state.pending_metrics:
            state.pending_metrics |= self._validate()
        self.metrics_log.append(state, state.pending_metrics)
        state.pending_metrics = None

    def _is_set_in_any_process(self, local_flag: bool) -> bool:
        if local_flag:
            self.accelerator.set_trigger()
        return self.accelerator.check_trigger()

    def _save_if_due(self, stop_requested: bool) -> None:
        step, interval = self.state.step, self.options.save_every
        should_stop = self._is_set_in_any_process(stop_requested)
        is_overdue = self._is_set_in_any_process(time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS)
        if should_stop or (step % interval == 0 if interval else is_overdue):
            self._save_state(should_wait=should_stop)
        if should_stop:
            self.accelerator.wait_for_everyone()
            raise RunError(f"Stopped and saved at step {step}. Run the same command with --resume.")

    def train(self) -> None:
        state, consecutive_skips = self.state, 0
        if not state.step:
            state.pending_metrics = {}
        self._log_pending_metrics()
        with (
            defer_termination() as stop_requested,
            self.save_on_error(),
            create_progress_bar("Training", initial=state.step, total=self._step_count, unit="step") as bar,
        ):
            while state.step < self._step_count:
                state.pending_metrics = metrics = self._run_step()
                consecutive_skips = (
                    0 if math.isfinite(metrics["loss"] + metrics["grad_norm"]) else consecutive_skips + 1
                )
                state.skipped_steps += bool(consecutive_skips)
                if consecutive_skips == _MAX_CONSECUTIVE_SKIPS:
                    raise _DivergenceError(f"The loss is not finite at step {state.step}. Lower --learning-rate.")
                self._log_pending_metrics()
                throughput = state.step * self.metrics_log.step_tokens / state.training_seconds
                summary = f"loss {metrics['loss']:.3f}, best drift {state.best_drift:.3f}, {throughput:,.0f} tokens/s"
                bar.set_postfix_str(summary, refresh=False)
                bar.update()
                self._save_if_due(stop_requested.is_set())
            self.checkpoints.wait_for_writes()
