"""Join the processes that `accelerate launch` started, or run as one process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, is_initialized
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from mqa_core.errors import InputError
from mqa_core.modeling.forward import list_decoder_layers
from mqa_core.modeling.loading import Model
from mqa_core.runtime.device import select_device
from mqa_distill.options import DistillOptions

# The other processes wait while the main one converts or writes.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


@contextmanager
def open_accelerator(output_directory: Path, options: DistillOptions) -> Iterator[tuple[Accelerator, torch.device]]:
    available = sorted(map(str, get_available_trackers()))
    for tracker in options.log_with:
        if tracker not in available:
            raise InputError(f"--log-with {tracker} is not installed. Installed: {', '.join(available) or 'none'}.")
    device, was_initialized = select_device(options.device), is_initialized()
    group = InitProcessGroupKwargs(backend="gloo" if device.type == "cpu" else "nccl", timeout=_PROCESS_GROUP_TIMEOUT)
    accelerator = Accelerator(
        cpu=device.type == "cpu" and not was_initialized,  # The caller's own Accelerator has fixed the device.
        device_placement=False,
        mixed_precision="no",  # The weights themselves are 16-bit, with compensated updates.
        log_with=list(options.log_with) or None,
        project_dir=f"{output_directory}-logs",
        kwargs_handlers=[group] if int(os.environ.get("WORLD_SIZE", 1)) > 1 else [],
    )
    try:
        yield accelerator, accelerator.device if accelerator.num_processes > 1 else device
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
        if not was_initialized:  # accelerate keeps its settings in process-wide singletons, with no public reset.
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def shard_like(reference: Tensor, full_tensor: Tensor) -> Tensor:
    """Under FSDP, return this process's shard of `full_tensor`, which broadcasts to the shape of `reference`."""
    if isinstance(reference, DTensor):
        return distribute_tensor(full_tensor, reference.device_mesh, reference.placements)
    return full_tensor


def gather_tensors(tensors: dict[str, Tensor], accelerator: Accelerator) -> dict[str, Tensor]:
    """Return full CPU tensors in the main process, and {} elsewhere. Under FSDP, every process must call it."""
    gathered = {}
    for name, tensor in tensors.items():
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if accelerator.is_main_process:
            gathered[name] = tensor.detach().cpu()
    return gathered


def is_sharded(accelerator: Accelerator) -> bool:
    return accelerator.distributed_type == DistributedType.FSDP


def shard_frozen_model(model: Model, device: torch.device) -> None:
    """Each process keeps a part of every layer, so all of them must then run the same forward passes."""
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for layer in list_decoder_layers(model):
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    model.to(device)


def reduce_minimum(value: int) -> int:
    """Return the smallest `value` of all processes."""
    return min(gather_object([value]))
