"""One optimizer step."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from mqa_core.modeling.forward import compute_hidden_states, list_decoder_layers
from mqa_core.modeling.hooks import override_forward
from mqa_core.modeling.lm_head import LMHead
from mqa_core.modeling.loading import Model, list_first_positions
from mqa_core.runtime.timing import measure_warm_seconds
from mqa_core.training.adam import Adam, AdamConfig
from mqa_core.training.distillation_loss import IGNORE_INDEX, Objective, compute_distillation_loss
from mqa_distill.distributed import is_sharded, reduce_minimum, shard_like
from mqa_distill.loaders.base import TrainingBatch
from mqa_distill.memory import plan_micro_batches
from mqa_distill.options import DistillOptions

_ADAM_CONFIG = AdamConfig(epsilon=1e-10, use_compensation=True)


class MicroBatch(NamedTuple):
    ids: Tensor  # [windows, length]
    position_ids: Tensor  # [windows, length]
    targets: Tensor  # [windows, length], on the CPU
    token_weights: Tensor  # [windows, length], on the CPU
    target_penalties: Tensor  # [windows, length], on the CPU
    teacher_hidden: Tensor  # [windows, length, hidden]
    is_packed: bool


class _StudentWithLoss(nn.Module):
    """Applies the LM head inside `forward`, where DDP and FSDP expect every weight to be used."""

    def __init__(self, student: Model, vocab_size: int) -> None:
        super().__init__()
        self.student, self._vocab_size = student, vocab_size
        self._no_split_modules = student._no_split_modules

    def forward(
        self, ids: Tensor, position_ids: Tensor, is_packed: bool, compute_output: Callable[[Tensor, LMHead], Tensor]
    ) -> Tensor:
        return compute_output(
            compute_hidden_states(self.student, ids, position_ids=position_ids, is_packed=is_packed),
            LMHead.from_model(self.student, self._vocab_size),
        )


class TrainStep:
    def __init__(
        self,
        accelerator: Accelerator,
        teacher: Model,
        student: Model,
        options: DistillOptions,
        frozen_row_mask: Tensor | None = None,
        use_compile: bool = False,
    ) -> None:
        """`frozen_row_mask` [rows] marks the rows of every trained weight that must not change."""
        assert options.batch_size and options.seq_len
        self._accelerator, self.teacher, self.student = accelerator, teacher, student
        self._max_grad_norm, self._frozen_row_mask = (
            options.max_grad_norm,
            None if frozen_row_mask is None else frozen_row_mask.to(teacher.device),
        )
        self._objective = Objective(options.temperature, options.next_token_share, use_compile)
        self.first_positions = list_first_positions(student.config)
        self.is_sharded, self.is_updating = is_sharded(accelerator), False
        shard_count = accelerator.num_processes if self.is_sharded else 1
        self._micro_batch_size = reduce_minimum(
            plan_micro_batches(student, teacher.device, options.batch_size, options.seq_len, shard_count)
        )
        # By layer, so that all layers share one compiled graph.
        layers = [*list_decoder_layers(teacher), *list_decoder_layers(student)] if use_compile else []
        self._compiled_forwards: dict[nn.Module, Callable[..., Any]] = {
            layer: torch.compile(layer.forward) for layer in layers
        }
        vocab_size = min(len(LMHead.from_model(model).weight) for model in (teacher, student))
        self.teacher_head = LMHead.from_model(teacher, vocab_size)
        self._optimizer = Adam(
            [weight for weight in student.parameters() if weight.requires_grad],
            replace(_ADAM_CONFIG, use_compile=use_compile and not self.is_sharded),
        )
        self._model, self._prepared_optimizer = accelerator.prepare(
            _StudentWithLoss(student, vocab_size), self._optimizer
        )
        self.weights = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that a resumed run needs."""
        tensors: dict[str, Tensor] = dict(self.weights)
        for name, weight in self.weights.items():
            tensors |= {f"{name}:{key}": tensor for key, tensor in self._optimizer.get_state(weight).items()}
        return tensors

    def iterate_micro_batches(self, batch: TrainingBatch, first_position: int) -> Iterator[MicroBatch]:
        parts = (tensor.split(self._micro_batch_size) for tensor in batch)
        for windows, position_ids, token_weights, target_penalties in zip(*parts, strict=True):
            is_packed = bool((position_ids[:, 1:] == 0).any())
            ids, position_ids = (
                tensor.to(self.teacher.device, non_blocking=True)
                for tensor in (windows[:, :-1].clamp(min=0), position_ids + first_position)
            )
            with torch.no_grad():
                teacher_hidden = compute_hidden_states(
                    self.teacher, ids, position_ids=position_ids, is_packed=is_packed
                )
            yield MicroBatch(
                ids, position_ids, windows[:, 1:], token_weights, target_penalties, teacher_hidden, is_packed
            )

    def run_student(self, batch: MicroBatch, compute_output: Callable[[Tensor, LMHead], Tensor]) -> Tensor:
        """`compute_output` gets the final hidden states, [windows, length, hidden], and the LM head."""
        return self._model(batch.ids, batch.position_ids, batch.is_packed, compute_output)

    def _compute_loss(self, batch: MicroBatch, hidden: Tensor, head: LMHead) -> Tensor:
        return compute_distillation_loss(
            hidden,
            head,
            batch.teacher_hidden,
            self.teacher_head,
            batch.targets,
            self._objective,
            batch.token_weights,
            batch.target_penalties,
        )

    def _mask_frozen_gradients(self, row_mask: Tensor) -> None:
        for name, weight in self.weights.items():
            if weight.grad is not None and ".lora_A." not in name:
                weight.grad.masked_fill_(shard_like(weight, row_mask.view(-1, *[1] * (weight.ndim - 1))), 0)

    def _accumulate_gradients(self, global_batch: TrainingBatch) -> Tensor:
        """Return this process's part of the loss."""
        accelerator = self._accelerator
        token_count = int((global_batch.windows[:, 1:] != IGNORE_INDEX).sum())
        local_batch = TrainingBatch(
            *(tensor.tensor_split(accelerator.num_processes)[accelerator.process_index] for tensor in global_batch)
        )
        local_loss = torch.zeros((), device=self.teacher.device)
        # The tokens decide, so that a resumed run makes the same choices.
        first_position = self.first_positions[int(global_batch.windows.sum()) % len(self.first_positions)]
        for count, batch in enumerate(self.iterate_micro_batches(local_batch, first_position), 1):
            is_last = count * self._micro_batch_size >= len(local_batch.windows)
            with nullcontext() if is_last else accelerator.no_sync(self._model):
                loss = self.run_student(batch, partial(self._compute_loss, batch)) / token_count
                accelerator.backward(loss * accelerator.num_processes)  # Gradients are averaged over processes.
            local_loss += loss.detach()
        return local_loss

    def run(
        self, global_batch: TrainingBatch, learning_rate: float, while_waiting: Callable[[], object] = lambda: None
    ) -> tuple[float, float]:
        """Train on the global batch. Return the loss and gradient norm; if either is not finite, nothing changed.

        `while_waiting` is called when the gradients' kernels are queued and the host would be idle.
        """
        accelerator = self._accelerator
        with override_forward(self._compiled_forwards):
            local_loss = self._accumulate_gradients(global_batch)
        if self._frozen_row_mask is not None:
            self._mask_frozen_gradients(self._frozen_row_mask)
        loss = accelerator.reduce(local_loss, "sum")
        grad_norm = accelerator.clip_grad_norm_(self._model.parameters(), self._max_grad_norm)
        while_waiting()
        result, self.is_updating = (float(loss), float(grad_norm)), True
        if math.isfinite(sum(result)):
            self._optimizer.set_learning_rate(learning_rate)
            self._prepared_optimizer.step()
        self._prepared_optimizer.zero_grad()
        self.is_updating = False
        return result

    def measure_step_seconds(self, batch: TrainingBatch) -> float:
        """The weights and the optimizer are left as they were. Every process gets the same result."""
        device = self.teacher.device
        seconds = measure_warm_seconds(
            lambda: self.run(batch, 0.0), device, repeat_count=1 if device.type == "cpu" else 3
        )
        self._optimizer.state.clear()
        return broadcast_object_list([seconds])[0]
