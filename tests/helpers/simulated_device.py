"""An accelerator that computes on the CPU, but has CUDA's rules on mixing devices.

It cannot be unregistered, so it needs a process of its own.
"""

from collections import Counter
from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
aten = torch.ops.aten
_COPIES = (aten.copy_, aten._to_copy, aten._copy_from)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # Their indices may be on the CPU.
_SYNCHRONIZING = (aten._local_scalar_dense, aten.nonzero, aten.equal)
_FACTORIES = (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default, aten.eye.default)
_FACTORIES += (aten.arange.default, aten.arange.start, aten.arange.start_step)
_libraries = []
counts = Counter()  # Of "synchronizations".


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=f"{NAME}:0", **layout)
        torch._C._set_conj(tensor, host.is_conj())
        torch._C._set_neg(tensor, host.is_neg())
        tensor.host = host
        return tensor

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return SimulatedTensor(tensors["host"])

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, *args, **kwargs or {})


class SimulatedGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_simulated = torch.device(device).type == NAME
        return generator

    def __init__(self, device="cpu"):
        pass


def _check_devices(operator, args, kwargs):
    packet = operator.overloadpacket
    if packet in _INDEXING and not isinstance(args[0], SimulatedTensor):
        raise RuntimeError(f"{operator} indexes a CPU tensor with a tensor on the device.")
    operands = tree_leaves((args[:1], args[2:]) if packet in _INDEXING else (args, kwargs))
    on_host = [operand for operand in operands if isinstance(operand, torch.Tensor) and operand.is_cpu]
    updated = args[0] if packet.__name__.endswith("_") else None
    # A scalar on the CPU may be read, but not updated.
    if packet not in _COPIES and any(operand.ndim or operand is updated for operand in on_host):
        raise RuntimeError(f"{operator} has operands on two devices.")
    if (generator := kwargs.get("generator")) and not generator.is_simulated:
        raise RuntimeError(f"{operator} has a CPU generator.")


def _run_operator(operator, *args, **kwargs):
    _check_devices(operator, args, kwargs)
    device = kwargs.get("device")
    is_on_host = device is not None and device.type != NAME
    counts["synchronizations"] += is_on_host or operator.overloadpacket in _SYNCHRONIZING
    host_args, host_kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.host, (args, kwargs))
    if device is not None and not is_on_host:
        host_kwargs["device"] = torch.device("cpu")
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _get_excluded_keys()):
        if operator is aten._copy_from.default:
            host_args[1].copy_(host_args[0])
            return args[1]
        result = operator(*host_args, **host_kwargs)
    if is_on_host:
        return result
    if operator is aten.copy_.default:
        return args[0]
    result = tree_map_only(torch.Tensor, SimulatedTensor, result)
    return return_and_correct_aliasing(operator, args, kwargs, result)


def _get_excluded_keys():
    """The host tensors have lazy conjugation of their own, which the caller's dispatch has already disabled."""
    keys = torch._C._dispatch_tls_local_exclude_set()
    return keys.remove(torch.DispatchKey.Conjugate).remove(torch.DispatchKey.Negative)


def _set_data(tensor, data):
    """`tensor.data = data` cannot change a tensor's class."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    torch.utils.swap_tensors(tensor, torch.nn.Parameter(data, tensor.requires_grad) if is_parameter else data)


def register_device():
    _setup_privateuseone_for_python_backend(NAME)
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(_run_operator, "PrivateUse1")
    for operator in _FACTORIES:
        _libraries[1].impl(operator, partial(_run_operator, operator), "PrivateUse1")
    torch.Generator, torch.Tensor.data = SimulatedGenerator, property(torch._C.TensorBase.data.__get__, _set_data)
    torch.accelerator.synchronize = lambda *_: None
    module = torch.get_device_module(NAME)
    module.get_rng_state = lambda *_: torch.get_rng_state()
    module.set_rng_state = lambda state, *_: torch.set_rng_state(state)
