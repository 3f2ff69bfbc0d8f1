"""The options of mqa-distill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import click

from mqa_core.architectures.sizes import TrainedScope
from mqa_core.config.options import Location, TrainingOptions, declare_integer, declare_option
from mqa_core.errors import InputError

DEFAULT_SEQ_LEN = 512
DEFAULT_RETRIEVAL_FRACTION = 0.2
DEFAULT_ON_POLICY_FRACTION = 0.5
_POSITIVE = click.FloatRange(0, min_open=True)
_POSITIVE_FINITE = click.FloatRange(0, math.inf, min_open=True, max_open=True)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainingOptions):
    section = "distill"

    teacher: Location = declare_option(
        None, "The original: directory, hub id or short name.", metavar="M", required=True
    )
    student: Location | None = declare_option(
        None, "The converted model.  [default: mqa-convert's output, created first if it is missing]", metavar="DIR"
    )
    kv_heads: int | None = declare_integer(None, "KV heads of the default student.  [default: 1]")
    head_dim: int | None = declare_integer(None, "Head size of the default student, if it is not the teacher's.")
    steps: int | None = declare_integer(None, "Optimizer steps.  [required without --minutes]")
    batch_size: int | None = declare_integer(
        None, "Windows per process and step.  [default: 1 on a CPU, else 4,096 or 8,192 tokens]"
    )
    grad_accum: int = declare_integer(1, "Batches in one step.")
    seq_len: int | None = declare_integer(
        None, f"Tokens in a window.  [default: {DEFAULT_SEQ_LEN}, or 2048 with --data on a large GPU]", minimum=2
    )
    train: TrainedScope | None = declare_option(
        None, "Which weights are trained.  [default: all, or as many as fit in memory]"
    )
    lora_target: Literal["all", "attention", "query"] = declare_option("attention", "Which matrices get adapters.")
    lora_rank: int = declare_integer(16, "Rank of the adapters.")
    learning_rate: float | None = declare_option(
        None,
        "Peak learning rate.  [default: scaled to the model and the run]",
        metavar="RATE",
        value_range=_POSITIVE_FINITE,
    )
    max_grad_norm: float = declare_option(1.0, "Clip the gradient to this norm.", metavar="NORM", value_range=_POSITIVE)
    temperature: float = declare_option(
        1.0, "Softens both models' predictions.", metavar="T", value_range=_POSITIVE_FINITE
    )
    next_token_share: float = declare_option(
        0.0, "Weight of the next-token cross-entropy in the loss.", metavar="SHARE", value_range=click.FloatRange(0, 1)
    )
    retrieval_fraction: float | None = declare_option(
        None,
        f"Fraction of windows that train retrieval from the context.  [default: {DEFAULT_RETRIEVAL_FRACTION}]",
        metavar="F",
        value_range=click.FloatRange(0, 1),
    )
    prompt_weight: float = declare_option(
        0.1,
        "Weight in the loss of a conversation's tokens that the assistant did not write.",
        metavar="W",
        value_range=click.FloatRange(0, 1),
    )
    on_policy_fraction: float | None = declare_option(
        None,
        f"Fraction of conversations that the student answers.  [default: {DEFAULT_ON_POLICY_FRACTION}]",
        metavar="F",
        value_range=click.FloatRange(0, 1),
    )
    eval_every: int | None = declare_integer(None, "Steps between held-out scores.  [default: about ten in the run]")
    save_every: int | None = declare_integer(
        None, "Steps between saves of the training state.  [default: every ten minutes]", affects_result=False
    )
    compile: Literal["auto", "always", "never"] = declare_option(
        "auto", "Use torch.compile. auto does in a long run on a GPU.", affects_result=False
    )
    resume: bool = declare_option(False, "Resume from the saved training state, if there is one.", affects_result=False)
    log_with: Sequence[str] = declare_option(
        (),
        "An accelerate tracker, such as tensorboard or wandb. Repeat for more.",
        metavar="NAME",
        affects_result=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.steps or self.minutes):
            raise InputError("Missing option --steps. Give it or --minutes.")
