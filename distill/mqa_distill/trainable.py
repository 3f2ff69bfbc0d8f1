"""Select the student's trainable parameters and their learning rate."""

import re
import statistics

import torch
from torch import Tensor, nn

from mqa_core.checkpoint.reader import Checkpoint
from mqa_core.modeling.loading import Model
from mqa_core.training.lr_schedule import compute_lr_scale
from mqa_distill.options import DistillOptions

_BASE_LEARNING_RATE = 0.012  # Times `compute_lr_scale`, at _BASE_STEP_TOKENS.
_BASE_STEP_TOKENS = 512
_LORA_MULTIPLIER = 20  # An adapter starts at zero, and one step of it changes a weight far less.
_MAX_BATCH_MULTIPLIER = 4
# A shorter run cannot recover from the noise of Adam's first steps at the full rate.
_FULL_RATE_STEPS = 256
_OTHER_MODALITY = re.compile(r"(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector")


def measure_lr_scale(student: Model) -> float:
    return statistics.median(compute_lr_scale(weight[:64]) for weight in student.parameters() if weight.ndim == 2)


def compute_default_learning_rate(lr_scale: float, options: DistillOptions, step_count: int, step_tokens: int) -> float:
    """It falls with the model's width, and rises with the root of the batch size."""
    rate = _BASE_LEARNING_RATE * lr_scale * (_LORA_MULTIPLIER if options.train == "lora" else 1)
    rate *= min(_MAX_BATCH_MULTIPLIER, (step_tokens / _BASE_STEP_TOKENS) ** 0.5)
    rate *= min(1, step_count / _FULL_RATE_STEPS) ** 0.5
    return float(f"{rate:.2g}")


def _is_in_scope(checkpoint: Checkpoint, scope: str, name: str) -> bool:
    """An encoder stays as it is, and so do the embeddings that it shares with the decoder."""
    architecture, name = checkpoint.architecture, checkpoint.get_canonical_name(name)
    if scope != "all":
        return architecture.is_attention_tensor(name, architecture.family.qkv_projections[0] * (scope == "query"))
    if architecture.is_encoder_decoder:
        return name.startswith("decoder.") and name not in architecture.family.tied_weights
    return not _OTHER_MODALITY.search(name)


def _add_lora_adapters(student: Model, checkpoint: Checkpoint, options: DistillOptions) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    target_modules = [
        name
        for name, module in student.named_modules()
        if isinstance(module, nn.Linear)
        and module is not student.get_output_embeddings()
        and not name.endswith(".router")  # A mixture's router returns more than a product.
        and _is_in_scope(checkpoint, options.lora_target, name + ".")
    ]
    with torch.random.fork_rng():
        torch.manual_seed(options.seed)
        config = LoraConfig(r=options.lora_rank, lora_alpha=options.lora_rank, target_modules=target_modules)
        inject_adapter_in_model(config, student)


def select_trainable_parameters(student: Model, checkpoint: Checkpoint, options: DistillOptions) -> Tensor | None:
    """If only Q is trained but is fused with K and V, return a [rows] mask of the rows that must not change."""
    assert options.train
    if options.train == "lora":
        _add_lora_adapters(student, checkpoint, options)
    else:
        for name, weight in student.named_parameters():
            weight.requires_grad_(_is_in_scope(checkpoint, options.train, name))
    architecture, scope = checkpoint.architecture, options.lora_target if options.train == "lora" else options.train
    if not architecture.family.fused_layout or scope != "query":
        return None
    query_rows = torch.zeros(architecture.query_heads * architecture.head_dim, dtype=torch.bool)
    kv_rows = torch.ones(architecture.kv_heads * architecture.head_dim, dtype=torch.bool)
    return architecture.fuse_qkv([query_rows, kv_rows, kv_rows], torch.cat)[0]
